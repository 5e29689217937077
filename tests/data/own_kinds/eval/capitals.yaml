_target_: capitals.Capitals
floor: 0.75
concurrency: 4
