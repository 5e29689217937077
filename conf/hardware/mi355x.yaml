vendor: amd
generation: cdna4
gpus_per_node: 8
memory_gb: 288
