# NVIDIA Dynamo's frontend. It is started for every row, with an etcd of its own.
name: dynamo
recipe:
  release:
    # Its workers import the last of these, and packages come without their dependencies.
    packages: [ai-dynamo==1.6.1, ai-dynamo-runtime==1.6.1, redis==8.2.1]
  on_sglang:
    when: {engine: sglang}
    packages: [ai-dynamo==1.6.1, ai-dynamo-runtime==1.6.1, redis==8.2.1, blake3==1.0.12]
  on_vllm:
    when: {engine: vllm}
    requirements: [vllm==0.31.0]  # its worker does not start on the engine's default release
  on_vllm_with_nvidia:
    when: {engine: vllm, vendor: nvidia}
    requirements: [vllm==0.31.0, nixl==1.5.2]
