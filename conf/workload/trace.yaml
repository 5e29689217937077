# Replays a trace in Mooncake's format, at its recorded times. Add load.file=trace.jsonl.
prompts: trace
prompt_format: ids
warmup_requests: 1
