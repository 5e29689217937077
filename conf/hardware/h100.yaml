generation: hopper
gpus_per_node: 8
memory_gb: 80
