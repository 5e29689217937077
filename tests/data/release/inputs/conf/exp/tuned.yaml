# A rehearsal that tunes among a server and two deployments.
model: own_8b
hardware: h100
cluster: rehearsal
eval: eos
load: {measure: count}
tune: {boots: 5}

grid:
  one: {tp: 2, isl: 16, osl: 4, concurrency: 2}
  two: {tp: 1, replicas: 2, isl: 16, osl: 4, concurrency: 2}
  split: {prefill: {tp: 1}, decode: {tp: 2}, isl: 16, osl: 4, concurrency: 2}
