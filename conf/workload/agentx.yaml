# InferenceX's timed protocol for agent sessions. `concurrency` counts sessions.
# See docs/reference/inferencex.md.
prompts: sessions
api: chat
file: hf://datasets/semianalysisai/cc-traces-weka-062126
start_within: [0.25, 0.75]  # of the first session's recorded time
warmups_per_user: 10
duration_s: 3600
max_failed_fraction: 0.1
body: {temperature: null}  # the model's own sampling settings
