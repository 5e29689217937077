# The same questions one at a time and all at once: batching must not change the score.
kind: canary
protocol: sglang
questions: 40
concurrency: 40
