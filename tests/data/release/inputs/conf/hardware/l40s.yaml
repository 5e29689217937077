generation: ada
gpus_per_node: 4
memory_gb: 48
