checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
precision: bf16
weights_gb: 0.27
context: 8192
