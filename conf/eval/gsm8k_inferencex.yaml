# GSM8K as InferenceX asks it: through the chat API, with five worked examples from the training split.
# It runs at the concurrency of the point that it follows.
kind: gsm8k
protocol: inferencex
