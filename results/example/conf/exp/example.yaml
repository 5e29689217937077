model: llama_8b_shape
hardware: h100
engine: vllm
prompt_format: ids

recipe:
  vllm:
    when: {engine: vllm}
    command: python3 -m vllm.entrypoints.cli.main serve
    args: {gpu-memory-utilization: 0.5}
  sglang:
    when: {engine: sglang}
    args:
      mem-fraction-static: 0.5
      attention-backend: triton
      sampling-backend: pytorch
      grammar-backend: none
      disable-prefill-cuda-graph: true

grid:
  short: {isl: 256, osl: 256, concurrency: [1, 4, 16, 64, 128]}
