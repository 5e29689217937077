recipe:
  release:
    requirements: [vllm==0.35.0]
