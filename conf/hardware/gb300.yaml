generation: blackwell
gpus_per_node: 4
memory_gb: 288
cpu_architecture: aarch64  # `stage` fetches images for this, whatever the login node is
