# GSM8K as SGLang's own script asks it: through the completions API, with the first five test rows as
# worked examples.
kind: gsm8k
protocol: sglang
concurrency: 128
