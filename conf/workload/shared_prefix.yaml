# Random prompts that begin with one of a few prefixes, as system prompts do.
shared_prefix_fraction: 0.5  # of isl
shared_prefixes: 4
requests_per_user: 10
warmups_per_user: 1
