"""What runs on a node: actors, GPUs, processes and their watchdog."""
