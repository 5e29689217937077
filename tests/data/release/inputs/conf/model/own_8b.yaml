checkpoint: example/Own-8B
precision: bf16
weights_gb: 16
context: 32768
floors: {inferencex: 0.8}
