"""The config language: Hydra, overrides, the schema and formulas."""
