# Random prompts of exactly isl tokens, and exactly osl tokens out.
requests_per_user: 4
warmups_per_user: 1
