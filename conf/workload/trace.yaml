# A Mooncake-format trace, on its own clock: load.file=trace.jsonl.
prompts: trace
prompt_format: ids
warmup_requests: 1
