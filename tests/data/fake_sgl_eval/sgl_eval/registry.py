def get(name):
    if name != "aime25":
        raise KeyError(f"Eval `{name}` not found. Available: aime25")
