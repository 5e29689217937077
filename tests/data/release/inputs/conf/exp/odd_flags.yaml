defaults: [own]

recipe:
  odd:
    args:
      max_num_seqs: $(2 * concurrency)
      cuda-graph-sizes: [1, 2, 4]
      no-enable-chunked-prefill: true
      disable-log-stats: false
      compilation-config: {level: 3, pass_config: {enable_fusion: true}}
      attention_config.use_trtllm_attention: true
      override-generation-config: '{"temperature": 0.5}'
      served-model-name: [first, second]
      seed: 1.10
    env: {MODE: off, SIZE: $(isl + osl)}

grid:
  same_place: {isl: 64, osl: 32, concurrency: [1, 2], args: {dtype: half}}
