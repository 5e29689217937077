# The engine's own router. It is started only for a row that has several workers, or `routed: true`.
name: native
recipe:
  vllm_router:
    when: {role: router, engine: vllm}
    requirements: [vllm-router==0.1.17]
    args: {log-level: warning}  # or else it logs every request
  sglang_router:
    when: {role: router, engine: sglang}
    requirements: [sglang-router==0.3.2]
    args: {log-level: warn}
  routing:
    when: {role: router}
    args:
      policy: round_robin  # the default, cache_aware, sends all prompts that begin alike to one worker
      worker-startup-check-interval: 1
      request-timeout-secs: 86400  # timeouts.stall_s decides when a request has hung
