# Asks short questions. The model must end each reply itself, before the token limit.
kind: eos
concurrency: 8
