# MiniMax-M3 with EAGLE3 speculative decoding on B200 and B300: InferenceX's grid, at its commit e4fcda4c.
defaults: [_minimax_m3_serving, _minimax_m3_eagle3]

grid:  # a range doubles, so 1..64 is 1, 2, 4, 8, 16, 32 and 64
  tp8:            {tp: 8, isl: [1024, 8192], concurrency: 1..64}
  tp8_ep8:        {tp: 8, ep: 8, isl: [1024, 8192], concurrency: 1..256}
  tp4:            {tp: 4, isl: [1024, 8192], concurrency: 1..64}
  tp4_ep4:        {tp: 4, ep: 4, isl: [1024, 8192], concurrency: 64..256}
  tp4_ep4_dpa_1k: {tp: 4, ep: 4, dp_attention: true, isl: 1024, concurrency: 128..512}
  tp4_ep4_dpa_8k: {tp: 4, ep: 4, dp_attention: true, isl: 8192, concurrency: 64..128}
  tp8_ep8_dpa_1k: {tp: 8, ep: 8, dp_attention: true, isl: 1024, concurrency: 256..512}
  tp8_ep8_dpa_8k: {tp: 8, ep: 8, dp_attention: true, isl: 8192, concurrency: 128..256}
