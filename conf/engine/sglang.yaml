recipe:
  release:  # hardware=cpu takes 1.0.1, whose GPU kernels are not all in the package index
    requirements: [sglang==0.5.23, --prerelease=allow]  # SGLang depends on pre-releases
  metrics:
    args:
      enable-metrics: true  # cache hits, preemptions and acceptance length come from /metrics
  mooncake:
    when: {role: [prefill, decode], vendor: nvidia}
    requirements: [sglang==0.5.23, mooncake-transfer-engine-cuda13==0.3.14, --prerelease=allow]
