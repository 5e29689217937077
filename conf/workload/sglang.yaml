# The protocol of sglang.bench_serving at a range ratio of 1: fixed lengths and one warm-up request.
requests_per_user: 4
warmup_requests: 1
