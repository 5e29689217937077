# Like `fixed`, but short enough for a first look on a CPU. The test request is its only warm-up.
requests_per_user: 2
warmups_per_user: 0
