# MiniMax-M3 without speculative decoding on B200 and B300: InferenceX's grid, at its commit e4fcda4c.
defaults: [_minimax_m3_serving]

recipe:
  b300:
    when: {engine: vllm, hardware: b300}
    args:
      # This is computed from the concurrency, so most B300 points need a boot of their own.
      max-cudagraph-capture-size: $(min(max(next_pow2(concurrency), 4), 2048))
    env:
      VLLM_FLOAT32_MATMUL_PRECISION: null

grid:  # a range doubles, so 1..64 is 1, 2, 4, 8, 16, 32 and 64
  tp8:            {tp: 8, isl: [1024, 8192], concurrency: 1..64}
  tp8_ep8_1k:     {tp: 8, ep: 8, isl: 1024, concurrency: 1..512}
  tp4_1k:         {tp: 4, isl: 1024, concurrency: 1..64}
  tp4_ep4_1k:     {tp: 4, ep: 4, isl: 1024, concurrency: 64..512}
  tp8_ep8_dpa_1k: {tp: 8, ep: 8, dp_attention: true, isl: 1024, concurrency: 256..1024}

  b200_tp4_ep4_dpa_1k: {when: {hardware: b200}, tp: 4, ep: 4, dp_attention: true, isl: 1024, concurrency: 128..512}
  b200_tp8_ep8_8k:     {when: {hardware: b200}, tp: 8, ep: 8, isl: 8192, concurrency: 1..256}
  b200_tp4_8k:         {when: {hardware: b200}, tp: 4, isl: 8192, concurrency: 1..64}
  b200_tp4_ep4_8k:     {when: {hardware: b200}, tp: 4, ep: 4, isl: 8192, concurrency: 64..256}
  b200_tp4_ep4_dpa_8k: {when: {hardware: b200}, tp: 4, ep: 4, dp_attention: true, isl: 8192, concurrency: 64..128}
  b200_tp8_ep8_dpa_8k: {when: {hardware: b200}, tp: 8, ep: 8, dp_attention: true, isl: 8192, concurrency: 128..256}

  b300_tp2_ep2_1k:     {when: {hardware: b300}, tp: 2, ep: 2, isl: 1024, concurrency: 16..128}
  b300_tp8_ep8_8k:     {when: {hardware: b300}, tp: 8, ep: 8, isl: 8192, concurrency: 1..512}
  b300_tp4_8k:         {when: {hardware: b300}, tp: 4, isl: 8192, concurrency: 1..128}
  b300_tp8_ep8_dpa_8k: {when: {hardware: b300}, tp: 8, ep: 8, dp_attention: true, isl: 8192, concurrency: 128..512}
