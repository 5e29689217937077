# Random prompts of exactly isl tokens, with replies of exactly osl tokens.
# A count "per user" is multiplied by the point's concurrency.
requests_per_user: 4
warmups_per_user: 1
