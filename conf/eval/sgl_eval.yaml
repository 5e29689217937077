# Runs SGLang's sgl-eval on the benchmark that eval.sgl_eval.task names.
kind: sgl_eval
concurrency: 64
