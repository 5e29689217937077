"""Turns config files and overrides into a plan: the servers to boot and the points to measure."""
