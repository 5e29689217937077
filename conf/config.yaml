# Every key is explained in docs/reference/keys.md.
defaults:
  - _self_
  - rules
  - model: []
  - hardware: []
  - engine: vllm
  - router: native
  - workload: fixed
  - eval: []
  - runtime: host
  - cluster: local

# Each of these, when set, replaces that value on every row of the grid.
concurrency: null
request_rate: null
isl: null
osl: null
num_requests: null
warmup_requests: null
repeats: null
prompt_format: null

grid: {}
recipe: {}
arms: {}
axes: {}
server: {args: {}, env: {}}  # for the command line; these override every recipe
weights: {}

load: {}
loadgen: builtin
only: {}
checks_only: false

limits: {}
search: false
tune:
  boots: null     # a number searches the axes and rows, in place of running them all
  seed: 0
  parallel: null  # null runs as many trials at once as fit
profile:
  seconds: null  # a number profiles the plan's one point for that long
  after_s: 5
  tool: torch    # or nsys
demand:
  request_rate: null  # a number has the report size a fleet for so many requests a second
gpu_hour_price: {}
verdict:
  metrics: [output_throughput]
  margin: 0.01
  threshold: 0.06  # a loss beyond this fails the gate, and repeats=auto stops once it is ruled out
  max_drift: 0.003 # in nats, for eval=drift; raise it for a change that is meant to be lossy
  max_repeats: 8   # for repeats=auto

url: null
tokenizer: null
served_model: null

results_dir: null  # null means results/<experiment>
cache_dir: null    # null means $SWEEP_CACHE_DIR, or else ~/.cache/inference-sweep
refresh_images: false
refresh_refs: false
commits: null  # a report's command sets this, to repeat a run at the same commits
simulate: false
exclusive: false
retry_failed: false
timeouts:
  boot_s: 3600  # for a server to become healthy
  router_s: 300  # for a router to list its workers, once they are healthy
  stall_s: 300  # for the next token on any stream
  flush_s: 30   # for the prefix cache to be reset between points
  drain_s: 120  # for someone else's process to leave the GPUs
  stop_s: 10    # between SIGTERM and SIGKILL
