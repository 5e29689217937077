concurrency: 4
request_rate: null
isl: 16
osl: 8
num_requests: null
warmup_requests: null
repeats: null
prompt_format: null
grid:
  fixed:
    isl: 1024
    osl: 256
    concurrency:
    - 1
    - 8
    - 32
recipe: {}
arms: {}
axes: {}
server:
  args: {}
  env: {}
weights: {}
load:
  measure: steady
  tolerance: 0.05
loadgen: builtin
only: {}
checks_only: false
limits:
  p99_ttft_ms: 500
search: false
tune:
  boots: null
  seed: 0
  parallel: null
profile:
  seconds: null
  after_s: 5
  tool: torch
gpu_hour_price: {}
verdict:
  metrics:
  - output_throughput
  margin: 0.01
url: http://127.0.0.1:8000
tokenizer: tokenizer
served_model: own_8b
results_dir: endpoint
cache_dir: null
refresh_images: false
simulate: false
exclusive: false
retry_failed: false
timeouts:
  boot_s: 3600
  stall_s: 300
  flush_s: 30
  drain_s: 120
  stop_s: 10
rules:
  marlin_on_vllm:
    when:
      precision:
      - bf16
      - fp16
      engine: vllm
    args:
      moe-backend: marlin
    reason: Marlin's MoE kernels cannot run unquantised (bf16) weights.
  marlin_on_sglang:
    when:
      precision:
      - bf16
      - fp16
      engine: sglang
    args:
      moe-runner-backend: marlin
    reason: Marlin's MoE kernels cannot run unquantised (bf16) weights.
  tc_piecewise:
    args:
      cuda-graph-backend-prefill: tc_piecewise
    reason: The tc_piecewise prefill graph dies at boot on MiniMax-M3, and SGLang
      has removed it.
  nvfp4_off_blackwell:
    when:
      precision: nvfp4
    unless:
      generation: blackwell
    reason: nvfp4 weights need a Blackwell GPU.
hardware:
  l40s:
    generation: ada
    gpus_per_node: 4
    memory_gb: 48
    name: l40s
engine:
  vllm:
    recipe:
      release:
        requirements:
        - vllm==0.35.0
      nixl:
        when:
          role:
          - prefill
          - decode
          vendor: nvidia
        requirements:
        - vllm==0.35.0
        - nixl==1.5.2
    name: vllm
router:
  name: native
  recipe:
    vllm_router:
      when:
        role: router
        engine: vllm
      requirements:
      - vllm-router==0.1.17
      args:
        log-level: warning
    sglang_router:
      when:
        role: router
        engine: sglang
      requirements:
      - sglang-router==0.3.2
      args:
        log-level: warn
    routing:
      when:
        role: router
      args:
        policy: round_robin
        worker-startup-check-interval: '1'
        request-timeout-secs: '86400'
workload:
  fixed:
    requests_per_user: 4
    warmups_per_user: 1
    name: fixed
eval:
  eos:
    kind: eos
    concurrency: 8
    name: eos
runtime:
  kind: host
cluster:
  kind: local
experiment: endpoint
api_key: null
gpus: 1
