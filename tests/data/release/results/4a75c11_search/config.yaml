concurrency: null
request_rate: null
isl: null
osl: null
num_requests: null
warmup_requests: null
repeats: null
prompt_format: null
grid:
  small:
    tp: 2
    isl: 16
    osl: 4
    concurrency: 1..4
recipe: {}
arms:
  baseline: {}
  eager:
    args:
      enforce-eager: true
  broken:
    env:
      SWEEP_STAND_IN: die_at_boot=1
server:
  args: {}
  env: {}
weights: {}
load: {}
loadgen: builtin
only: {}
checks_only: false
limits:
  p99_ttft_ms: 60000
search: true
gpu_hour_price: {}
verdict:
  metrics:
  - output_throughput
  margin: 0.01
url: null
tokenizer: null
served_model: null
results_dir: stored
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
    name: vllm
workload:
  fixed:
    requests_per_user: 4
    warmups_per_user: 1
    name: fixed
eval:
  gsm8k_sglang:
    kind: gsm8k
    protocol: sglang
    concurrency: 128
    name: gsm8k_sglang
runtime:
  kind: host
cluster:
  kind: rehearsal
  virtual_nodes: 1
experiment: stored
