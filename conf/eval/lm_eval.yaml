# Runs EleutherAI's lm-eval on the task that eval.lm_eval.task names.
kind: lm_eval
concurrency: 64
