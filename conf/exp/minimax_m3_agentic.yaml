# MiniMax-M3 on replayed coding-agent sessions: InferenceX's 15 points on B200 and 8 on B300.
defaults:
  - override /eval: tool_calls  # on a boot of its own, as a fixed acceptance length gives wrong text

model: minimax_m3_nvfp4
hardware: [b200, b300]
engine: vllm
workload: agentx
runtime: container

verdict:
  metrics: [total_token_throughput, p90_e2e_throughput_per_user]

recipe:
  vllm:
    when: {engine: vllm}
    image: vllm/vllm-openai:v0.36.0  # InferenceX ran a nightly build of August 2026
    acceptance_length: 2.78  # published for this draft model; made-up text would not reach the real one
    args:
      gpu-memory-utilization: 0.9
      kv-cache-dtype: fp8
      max-num-batched-tokens: 16384
      max-cudagraph-capture-size: 512
      stream-interval: 20
      enable-prefix-caching: true
      language-model-only: true
      enable-flashinfer-autotune: false
      enable-auto-tool-choice: true
      reasoning-parser: minimax_m3
      tool-call-parser: minimax_m3
      default-chat-template-kwargs: {thinking_mode: enabled}
      attention-config: {backend: FLASHINFER, use_trtllm_attention: true, indexer_kv_dtype: fp8}
      speculative-config:
        method: eagle3
        model: Inferact/MiniMax-M3-EAGLE3-GQA
        num_speculative_tokens: 3
        attention_backend: FLASH_ATTN
    env:
      VLLM_ENGINE_READY_TIMEOUT_S: 3600  # loading the weights takes longer than the default allows
      VLLM_FLOAT32_MATMUL_PRECISION: high
      VLLM_FLASHINFER_ALLREDUCE_BACKEND: trtllm
      PYTHONNOUSERSITE: 1
  dram_offload:
    when: {engine: vllm, row: [b200_tp4_dram, b300_tp4_dram, b300_tp2_dram]}
    args:
      kv-transfer-config:
        kv_connector: SimpleCPUOffloadConnector
        kv_role: kv_both
        kv_connector_extra_config: {lazy_offload: true}
    env:
      VLLM_USE_SIMPLE_KV_OFFLOAD: 1

# A DRAM budget is the server's share of a 3 TB node, in GB. InferenceX's launcher passes it as GiB.
grid:
  tp8: {tp: 8, concurrency: 1}
  tp4: {tp: 4, concurrency: [1, 5, 10, 15, 20]}
  b200_tp4_dram:
    when: {hardware: b200}
    tp: 4
    concurrency: [15, 20, 25, 30, 32, 34, 36, 38, 40]
    args:
      kv-transfer-config.kv_connector_extra_config.cpu_bytes_to_use: $(1499 * 2**30)
  b300_tp4_dram:
    when: {hardware: b300}
    tp: 4
    concurrency: 30
    args:
      kv-transfer-config.kv_connector_extra_config.cpu_bytes_to_use: $(1024 * 2**30)
  b300_tp2_dram:  # on B200, the KV of one request of a million tokens would not fit in two GPUs
    when: {hardware: b300}
    tp: 2
    concurrency: 24
    args:
      kv-transfer-config.kv_connector_extra_config.cpu_bytes_to_use: $(749 * 2**30)
