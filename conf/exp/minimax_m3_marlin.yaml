# Is --moe-backend marlin faster? Where its condition does not hold, both arms give the same server, which is
# measured once.
defaults: [_minimax_m3_serving]

model: [minimax_m3, minimax_m3_mxfp8]
hardware: [b200, b300, h200, mi355x]

arms:
  baseline: {}
  marlin:
    when: {precision: mxfp8, generation: blackwell, parallelism: tp}
    args:
      moe-backend: marlin

grid:
  tp8:     {tp: 8, isl: 8192, concurrency: [1, 16, 64]}
  tp8_ep8: {tp: 8, ep: 8, isl: 8192, concurrency: [1, 16, 64]}
  # A verdict needs repeats, but only where the arms differ.
  tp8_repeated: {when: {precision: mxfp8, generation: blackwell}, tp: 8, isl: 8192, concurrency: [1, 16, 64], repeats: 4}
