# A mixture-of-experts model for text and images. It has 427B parameters, of which 26B are active.
checkpoint: MiniMaxAI/MiniMax-M3
precision: bf16
weights_gb: 854
context: 1048576
floors: {sglang: 0.84, inferencex: 0.90}

recipe:
  vllm:
    when: {engine: vllm}
    image: vllm/vllm-openai:minimax-m3  # the model's launch build, which InferenceX ran
    args:
      block-size: 128  # its sparse attention works in blocks of 128
      trust-remote-code: true
  vllm_on_amd:
    when: {engine: vllm, vendor: amd}
    image: vllm/vllm-openai-rocm:minimax-m3
    args:
      attention-backend: TRITON_ATTN
    env:
      VLLM_USE_BREAKABLE_CUDAGRAPH: 0
  sglang:
    when: {engine: sglang}
    args:
      trust-remote-code: true
  sglang_on_nvidia:
    when: {engine: sglang, vendor: nvidia}
    image: lmsysorg/sglang:v0.5.23-cu130
