recipe:
  release:
    requirements: [sglang==0.5.23, --prerelease=allow]  # it pins pre-releases
  metrics:
    args:
      enable-metrics: true  # cache hits, preemptions and acceptance length come from /metrics
