# A small real model on a real engine, on this node's GPU or else its CPU.
model: smollm2_135m
hardware: auto
engine: sglang
runtime: venv
workload: brief

recipe:
  cpu:
    when: {vendor: cpu, engine: [sglang, vllm]}
    args:
      dtype: float32  # most CPUs have no bf16 instructions
  sglang:
    when: {engine: sglang}
    args:
      context-length: 2048
  sglang_on_a_gpu:
    when: {engine: sglang, vendor: nvidia}
    args:
      mem-fraction-static: 0.5  # leaves room for a desktop
      # The defaults compile kernels at the first boot, which needs the CUDA toolkit.
      attention-backend: triton
      sampling-backend: pytorch
  vllm:
    when: {engine: vllm}
    args:
      max-model-len: 2048

grid:
  small: {isl: 64, osl: 16, concurrency: [1, 2, 4]}
