# Short questions must end by themselves.
kind: eos
concurrency: 8
