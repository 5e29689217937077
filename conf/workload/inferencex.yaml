# InferenceX's protocol: text to /v1/completions, in a closed loop.
input_bounds: [0.8, 1.0]  # multiples of isl
output_bounds: [0.8, 1.0]
requests_per_user: 10
warmups_per_user: 2
