"""From Hydra configs to frozen values: the servers to boot and the points to measure."""
