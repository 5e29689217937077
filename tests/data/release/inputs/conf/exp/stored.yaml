# The experiment behind the stored results folder. Its last arm never boots.
model: own_8b
hardware: h100
cluster: rehearsal
eval: gsm8k_sglang

search: true
limits: {p99_ttft_ms: 60000}

arms:
  baseline: {}
  eager: {args: {enforce-eager: true}}
  broken: {env: {SWEEP_STAND_IN: die_at_boot=1}}

grid:
  small: {tp: 2, isl: 16, osl: 4, concurrency: 1..4}
