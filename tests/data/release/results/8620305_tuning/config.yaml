concurrency: null
request_rate: null
isl: null
osl: null
num_requests: null
warmup_requests: null
repeats: null
prompt_format: null
grid:
  one:
    tp: 2
    isl: 16
    osl: 4
    concurrency: 2
  two:
    tp: 1
    replicas: 2
    isl: 16
    osl: 4
    concurrency: 2
  split:
    prefill:
      tp: 1
    decode:
      tp: 2
    isl: 16
    osl: 4
    concurrency: 2
recipe: {}
arms: {}
axes: {}
server:
  args: {}
  env: {}
weights: {}
load:
  measure: count
loadgen: builtin
only: {}
checks_only: false
limits: {}
search: false
tune:
  boots: 5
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
url: null
tokenizer: null
served_model: null
results_dir: tuned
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
model:
  own_8b:
    checkpoint: example/Own-8B
    precision: bf16
    weights_gb: 16
    context: 32768
    floors:
      inferencex: 0.8
    name: own_8b
hardware:
  h100:
    generation: hopper
    gpus_per_node: 8
    memory_gb: 80
    name: h100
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
  kind: rehearsal
  virtual_nodes: 1
experiment: tuned
