# Short points on half a node.
model: smollm2_135m
hardware: b200
engine: vllm

grid:
  short: {tp: 4, isl: 16, osl: 16, concurrency: [1, 2, 4]}
