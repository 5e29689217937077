# Asks the same questions one at a time and then all at once. Batching must not change the score.
kind: canary
protocol: sglang
questions: 40
concurrency: 40
