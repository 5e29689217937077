# What the MiniMax-M3 throughput experiments share: InferenceX's recipe and load protocol.
defaults:
  - override /eval: gsm8k_inferencex

model: minimax_m3_mxfp8
hardware: [b200, b300]
engine: vllm
workload: inferencex
runtime: container

eval:
  gsm8k_inferencex:
    when: {isl: 8192, osl: 1024}
    min_concurrency: 16
    at: highest_and_median

recipe:
  vllm:
    when: {engine: vllm}
    args:
      gpu-memory-utilization: 0.9
      max-model-len: $(isl + osl + 256)
      language-model-only: true
      max-cudagraph-capture-size: 2048
      max-num-batched-tokens: $(2 * isl)
      stream-interval: 20
      enable-prefix-caching: false
    env:
      VLLM_ENGINE_READY_TIMEOUT_S: 3600  # loading the weights takes longer than the default allows
      VLLM_FLOAT32_MATMUL_PRECISION: high
  sglang:  # for engine=sglang; InferenceX has no such recipe
    when: {engine: sglang}
    args:
      context-length: $(isl + osl + 256)
      stream-interval: 20
      disable-radix-cache: true
