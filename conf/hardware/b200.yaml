generation: blackwell
gpus_per_node: 8
memory_gb: 180
peaks:  # dense, as its maker publishes them for HGX boards
  memory_tb_s: 7.7
  bf16_tflops: 2250
  fp8_tflops: 4500
  int8_tflops: 4500
  fp4_tflops: 9000
