# The best recipe that tuning found. To run it:
#   python -m sweep --config-dir tuned/conf +exp=best
defaults:
- override /model: []
experiment: tuned_best
model:
  own_8b:
    checkpoint: example/Own-8B
    precision: bf16
    weights_gb: 16
    context: 32768
    floors:
      inferencex: 0.8
    name: own_8b
hardware: h100
engine: vllm
workload: fixed
eval: eos
runtime: host
cluster: rehearsal
grid:
  one:
    tp: 2
    isl: 16
    osl: 4
    concurrency: 2
  two: null
  split: null
load:
  measure: count
