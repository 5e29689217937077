# Sends each of your own prompts once. Add load.file=prompts.jsonl. A reply may end before osl tokens.
prompts: file
ignore_eos: false
warmups_per_user: 1
