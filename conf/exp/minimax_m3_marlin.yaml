# Is --moe-backend marlin faster, and does it compute the same thing? Where its condition does not hold, both
# arms give the same server, which is measured once.
defaults:
  - _minimax_m3_serving
  - override /eval: [gsm8k_inferencex, drift]

model: [minimax_m3, minimax_m3_mxfp8]
hardware: [b200, b300, h200, mi355x]

eval:
  drift:
    when: {precision: mxfp8, generation: blackwell, parallelism: tp}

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
