# GSM8K as SGLang's own script asks it: completions, with the first five test rows as shots.
kind: gsm8k
protocol: sglang
concurrency: 128
