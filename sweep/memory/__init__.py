"""What a model needs of a GPU's memory, and so which servers can boot and how many tokens they cache."""
