generation: blackwell
gpus_per_node: 4
memory_gb: 185
cpu_architecture: aarch64  # images are fetched for this CPU, even from an x86 login node
