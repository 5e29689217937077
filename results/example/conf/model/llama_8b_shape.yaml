# A folder with Llama-3-8B's config, a 4,096-token context and a made-up tokenizer. It holds no weights.
checkpoint: /tmp/model
precision: bf16
weights_gb: 16
context: 4096

recipe:
  random_weights:
    args: {load-format: dummy}
