# GSM8K as InferenceX's lm-eval asks it: through the chat API, after five worked examples that are drawn from
# the training split for each question and sent as turns. It runs at the concurrency of the point that it follows.
kind: gsm8k
protocol: inferencex
