recipe:
  release:
    requirements: [sglang==0.5.23, --prerelease=allow]  # SGLang depends on pre-releases
  metrics:
    args:
      enable-metrics: true  # cache hits, preemptions and acceptance length come from /metrics
