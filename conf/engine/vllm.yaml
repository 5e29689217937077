recipe:
  release:
    requirements: [vllm==0.36.0]
  nixl:
    when: {role: [prefill, decode], vendor: nvidia}
    requirements: [vllm==0.36.0, nixl==1.5.2]
