# Plays each recorded agent session or conversation once, from its start. Add load.file=PATH.
# `concurrency` counts sessions. See docs/workloads.md.
prompts: sessions
api: chat
warmup_requests: 1
