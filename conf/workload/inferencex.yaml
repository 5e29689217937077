# InferenceX's protocol: random text is sent to /v1/completions, at a fixed concurrency.
input_bounds: [0.8, 1.0]  # the shortest and longest prompt, as multiples of isl
output_bounds: [0.8, 1.0]
requests_per_user: 10
warmups_per_user: 2
