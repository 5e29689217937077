concurrency: null
request_rate: null
isl: null
osl: null
num_requests: null
warmup_requests: null
repeats: null
prompt_format: ids
grid:
  short:
    isl: 256
    osl: 256
    concurrency:
    - 1
    - 4
    - 16
    - 64
    - 128
recipe:
  vllm:
    when:
      engine: vllm
    command: python3 -m vllm.entrypoints.cli.main serve
    args:
      gpu-memory-utilization: '0.5'
  sglang:
    when:
      engine: sglang
    args:
      mem-fraction-static: '0.5'
      attention-backend: triton
      sampling-backend: pytorch
      grammar-backend: none
      disable-prefill-cuda-graph: true
arms: {}
server:
  args: {}
  env: {}
weights: {}
load: {}
loadgen: builtin
only: {}
checks_only: false
limits: {}
search: false
gpu_hour_price: {}
verdict:
  metrics:
  - output_throughput
  margin: 0.01
url: null
tokenizer: null
served_model: null
results_dir: null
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
  llama_8b_shape:
    checkpoint: /tmp/model
    precision: bf16
    weights_gb: 16
    context: 4096
    recipe:
      random_weights:
        args:
          load-format: dummy
    name: llama_8b_shape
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
runtime:
  kind: host
cluster:
  kind: local
experiment: example
