# Its hosts are aarch64, so images must be built for that.
generation: blackwell
gpus_per_node: 4
memory_gb: 288
