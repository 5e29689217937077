# GSM8K as InferenceX asks it: chat, five shots from the training split, at the point's concurrency.
kind: gsm8k
protocol: inferencex
