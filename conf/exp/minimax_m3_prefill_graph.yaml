# Is SGLang faster with its breakable prefill CUDA graph, and are its answers still right?
model: minimax_m3_nvfp4
hardware: gb300
engine: sglang
workload: sglang
runtime: container
eval: [drift, gsm8k_sglang, canary, eos, image]

isl: 8192
osl: 1024
repeats: 4
verdict:
  metrics: [median_ttft_ms, output_throughput]

recipe:
  serving:
    when: {engine: sglang}
    args:
      context-length: 1048576
      reasoning-parser: auto
      tool-call-parser: auto
    env:
      SGLANG_DISABLE_MSA: 1

arms:
  baseline:
    args: {cuda-graph-backend-prefill: disabled}
  breakable:
    args: {cuda-graph-backend-prefill: breakable}

grid:
  tp4_alone:     {when: {engine: sglang}, tp: 4, concurrency: 1, num_requests: 12}
  tp4_16:        {when: {engine: sglang}, tp: 4, concurrency: 16, num_requests: 64}
  tp4_64:        {when: {engine: sglang}, tp: 4, concurrency: 64, num_requests: 256}
  tp4_dpa_alone: {when: {engine: sglang}, tp: 4, ep: 4, dp_attention: true, concurrency: 1, num_requests: 12}
  tp4_dpa_64:    {when: {engine: sglang}, tp: 4, ep: 4, dp_attention: true, concurrency: 64, num_requests: 256}
