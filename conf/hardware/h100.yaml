generation: hopper
gpus_per_node: 8
memory_gb: 80
peaks:  # dense, as its maker publishes them for the SXM module
  memory_tb_s: 3.35
  bf16_tflops: 989
  fp8_tflops: 1979
  int8_tflops: 1979
  not_for: [PCIe, NVL]
