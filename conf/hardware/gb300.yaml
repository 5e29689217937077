generation: blackwell
gpus_per_node: 4
memory_gb: 278
cpu_architecture: aarch64  # images are fetched for this CPU, even from an x86 login node
peaks:  # dense, as its maker publishes them
  memory_tb_s: 8
  bf16_tflops: 2500
  fp8_tflops: 5000
  fp4_tflops: 15000
