# EAGLE3 speculative decoding for MiniMax-M3, which InferenceX calls MTP.
load:
  chat_template: true  # raw random tokens distort the acceptance rate

recipe:
  eagle3_on_vllm:
    when: {engine: vllm}
    args:
      speculative-config:
        method: eagle3
        model: Inferact/MiniMax-M3-EAGLE3
        num_speculative_tokens: 3
        # FlashInfer's kernel for 128-token pages needs grouped-query attention, which the draft model lacks.
        attention_backend: FLASH_ATTN
  eagle3_on_sglang:  # for engine=sglang; InferenceX has no such recipe
    when: {engine: sglang}
    args:
      speculative-algorithm: EAGLE3
      speculative-draft-model-path: Inferact/MiniMax-M3-EAGLE3
      speculative-num-steps: 3
      speculative-eagle-topk: 1
      speculative-num-draft-tokens: 4
