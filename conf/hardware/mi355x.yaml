vendor: amd
generation: cdna4
gpus_per_node: 8
memory_gb: 288
peaks:  # dense, as its maker publishes them
  memory_tb_s: 8
  bf16_tflops: 2500
  fp8_tflops: 5000
  int8_tflops: 5000
  fp4_tflops: 10100
