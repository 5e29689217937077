# Serves on the CPU, with no GPU. Each server takes a whole node.
vendor: cpu
generation: cpu
gpus_per_node: 0

recipe:
  sglang:
    when: {engine: sglang}
    args:
      device: cpu
      attention-backend: torch_native
      max-total-tokens: 8192  # or else its KV cache takes most of the machine's memory
    requirements: [sglang==1.0.1, --prerelease=allow]
    bare_requirements: [vllm==0.36.0]  # on a CPU, SGLang imports one operator from vLLM
    # A CPU server never loads these GPU kernels and tools. Leaving them out saves about 4 GB.
    skip_packages: [
      anthropic, blobfile, build, cuda-python, cuda-tile, deepseek-recipe, flash-attn-4, flashinfer-python,
      humming-kernels, kernels, llguidance, modelscope, nccl-extensions, nccl4py, numba, nvidia-cuda-nvcc,
      nvidia-cudnn-frontend, nvidia-cutlass-dsl, nvidia-mathdx, nvshmem4py-cu13, outlines, py-spy,
      quack-kernels, sgl-deep-ep, sgl-deep-gemm, sgl-deepseek-recipe, sgl-fa3, sgl-flash-mla, sglang-kernel,
      smg-grpc-servicer, tilelang, timm, tml-renderers, torch-memory-saver, torchaudio, torchcodec,
    ]
  vllm_transfer:
    when: {engine: vllm, role: [prefill, decode]}
    args:
      kv-transfer-config.kv_buffer_device: cpu
    packages: [nixl==1.5.2, nixl-cu13==1.5.2]
  sglang_transfer:
    when: {engine: sglang, role: [prefill, decode]}
    args:
      disaggregation-transfer-backend: mooncake_tcp
      disable-overlap-schedule: true
      disaggregation-decode-retraction-backup: cpu_tensor  # the default calls CUDA at boot
    env:
      SGLANG_DISAGGREGATION_ALL_CP_RANKS_TRANSFER: 1  # without it, the first transfer calls CUDA
    packages: [mooncake-transfer-engine-non-cuda==0.3.13.post1]
