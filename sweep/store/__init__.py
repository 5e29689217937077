"""The results directory: schemas, safe writes and resume."""
