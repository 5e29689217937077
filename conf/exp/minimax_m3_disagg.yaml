# MiniMax-M3 on B200 with prefill and decode on separate workers, behind Dynamo: InferenceX's nine points.
defaults:
  - override /eval: gsm8k_inferencex

model: minimax_m3_nvfp4
hardware: b200
engine: vllm
router: dynamo
workload: inferencex
runtime: container
isl: 8192
load: {chat_template: true}  # as srt-slurm's benchmark does

eval:
  gsm8k_inferencex: {min_concurrency: 16, at: highest_and_median}

grid:
  1p1d:
    prefill: &prefill {tp: 2, ep: 2, dp_attention: true}
    decode: {tp: 4}
    concurrency: [1, 4, 8, 16]
  1p2d: &spread
    prefill: *prefill
    decode: {tp: 4, replicas: 2}
    spread_workers: true  # each on a node of its own, so these rows take 3 to 6
    concurrency: 64
  2p2d: {<<: *spread, prefill: {<<: *prefill, replicas: 2}, concurrency: 128}
  3p2d: {<<: *spread, prefill: {<<: *prefill, replicas: 3}, concurrency: [256, 512]}
  4p2d: {<<: *spread, prefill: {<<: *prefill, replicas: 4}, concurrency: 1024}

recipe:
  workers:
    # The release that our Dynamo is made for. InferenceX ran development builds of both, from mid-2026.
    image: vllm/vllm-openai:v0.31.0
    args:
      served-model-name: nvidia/MiniMax-M3-NVFP4
      kv-transfer-config.kv_role: kv_both
      attention-config: {backend: FLASHINFER, use_trtllm_attention: true, indexer_kv_dtype: fp8}
      kv-cache-dtype: fp8
      gpu-memory-utilization: 0.9
      max-model-len: $(isl + osl + 256)
      max-num-batched-tokens: $(2 * isl)
      max-cudagraph-capture-size: 2048
      stream-interval: 32
      language-model-only: true
      enable-prefix-caching: false
      enable-flashinfer-autotune: false
    env:
      VLLM_FLOAT32_MATMUL_PRECISION: high
      UCX_TCP_AF_PRIO: inet
  decode:
    when: {role: decode}
    args:
      attention-config.minimax_m3_msa_decode_backend: cutlass
      max-num-seqs: 1024

  # From 64 users on, the workers are tuned for throughput.
  busy_workers:
    when: {row: &busy [1p2d, 2p2d, 3p2d, 4p2d]}
    args:
      async-scheduling: true
    env:
      NCCL_CUMEM_ENABLE: 1
      NCCL_MNNVL_ENABLE: 1
      NCCL_NVLS_ENABLE: 1
      NCCL_TIMEOUT: 1800
      NVIDIA_GDRCOPY: 1
      NVSHMEM_IB_ENABLE_IBGDA: 1
      PYTHONUNBUFFERED: 1
      TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC: 1800
      VLLM_LOG_STATS_INTERVAL: 1
      VLLM_NIXL_ABORT_REQUEST_TIMEOUT: 300
      VLLM_RANDOMIZE_DP_DUMMY_INPUTS: 1
      VLLM_SKIP_P2P_CHECK: 1
      VLLM_USE_DEEP_GEMM: 1
      VLLM_USE_FLASHINFER_MOE_FP4: 1
      VLLM_USE_NCCL_SYMM_MEM: 1
      VLLM_USE_TRTLLM_RAGGED_DEEPSEEK_PREFILL: 0
  busy_prefill:
    when: {row: *busy, role: prefill}
    args:
      max-num-seqs: 16
      enforce-eager: true
      enable-chunked-prefill: false
  busy_decode:
    when: {row: *busy, role: decode}
    args:
      max-num-seqs: $(concurrency // 2)  # each of the two workers takes half of the users
      compilation-config: {cudagraph_mode: FULL_DECODE_ONLY, custom_ops: [+rms_norm], pass_config: {}}
      all2all-backend: deepep_low_latency
      enable-dbo: true
      dbo-decode-token-threshold: 32
    env:
      VLLM_MOE_DP_CHUNK_SIZE: 384
      VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD: 8192
  busy_router:
    when: {row: *busy, role: router}
    args:
      dyn-chat-processor: vllm
      reasoning-parser: minimax_m3
