# This machine's NVIDIA GPU if it has one, and otherwise its CPU.
defaults: [cpu]
