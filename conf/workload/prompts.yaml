# Your own prompts, each sent once: load.file=prompts.jsonl. A reply may end before osl tokens.
prompts: file
ignore_eos: false
warmups_per_user: 1
