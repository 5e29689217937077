# What the folders beside this file hold, as they open today. Each is named after the commit that wrote it.
# No figure in them is a real engine's. Their configs are in ../inputs.
#
# 4a75c11_search    +exp=stored: a rehearsed search with three arms, an eval and failed rows.
# 8620305_tuning    +exp=tuned: a rehearsal that tunes among a server and a deployment.
# 8620305_endpoint  Three runs of +exp=endpoint against the scripted server of tests/load/server.py: sessions, an
#                   open loop, and a steady point with an eval.

4a75c11_search:
  points:
  - {row_id: 003fe675d2f65ae3-af6df552, arm: baseline, workload: fixed, concurrency: 2, gpus: 2, status: ok, valid: true,
    completed: 8, output_throughput: 289.97, median_ttft_ms: 6.02, checks_passed: true, samples: 0, measure: count}
  - {row_id: 17291e682a5a0c08-2d891793, arm: baseline, workload: fixed, concurrency: 3, gpus: 2, status: ok, valid: true,
    completed: 8, output_throughput: 403.36, median_ttft_ms: 5.88, checks_passed: true, samples: 0, measure: count}
  - {row_id: 61d2ceca579a0d81-1f5cc84f, arm: baseline, workload: fixed, concurrency: 4, gpus: 2, status: ok, valid: true,
    completed: 8, output_throughput: 530.45, median_ttft_ms: 6.72, checks_passed: true, samples: 0, measure: count}
  - {row_id: 27807472f4ee04d8-98479eaa, arm: eager, workload: fixed, concurrency: 2, gpus: 2, status: ok, valid: true, completed: 8,
    output_throughput: 283.0, median_ttft_ms: 6.06, checks_passed: true, samples: 0, measure: count}
  - {row_id: 43298f9b1acef014-8aecbf47, arm: eager, workload: fixed, concurrency: 3, gpus: 2, status: ok, valid: true, completed: 8,
    output_throughput: 361.1, median_ttft_ms: 6.16, checks_passed: true, samples: 0, measure: count}
  - {row_id: 8b2b05f17a943ec1-d7b0e7bc, arm: eager, workload: fixed, concurrency: 4, gpus: 2, status: ok, valid: true, completed: 8,
    output_throughput: 478.38, median_ttft_ms: 7.8, checks_passed: true, samples: 0, measure: count}
  - {row_id: 0d4c05f5c542eec7-9552493d, arm: broken, workload: fixed, concurrency: 2, gpus: 2, status: boot_failed, valid: false,
    samples: 0, measure: count}
  evals:
  - {row_id: 8cd1e96fed97c36f-23fcc471, eval: gsm8k_sglang, status: ok, questions: 8, score: 1.0}
  - {row_id: ec0d3164bac98417-0ca3f72b, eval: gsm8k_sglang, status: ok, questions: 8, score: 1.0}
  - {row_id: bee3dad7f99b8e41-17804f85, eval: gsm8k_sglang, status: boot_failed}
  boots:
  - {boot_id: 50038264219bf503-8e9804, status: ok}
  - {boot_id: 9868c08559983a27-175b1e, status: ok}
  - {boot_id: 6b12079fab7da579-46dd3a, status: boot_failed}
8620305_endpoint:
  points:
  - {row_id: 2e7525248492bb94-dd732135, arm: baseline, workload: sessions, measure: count, concurrency: 2, gpus: 1, status: ok,
    valid: true, completed: 5, output_throughput: 48.71, median_ttft_ms: 42.37, checks_passed: true, samples: 1}
  - {row_id: 1716b66443da0a2a-c9c526ed, arm: baseline, workload: fixed, measure: count, request_rate: 10.0, gpus: 1, status: ok,
    valid: true, completed: 12, output_throughput: 74.66, median_ttft_ms: 41.58, checks_passed: true, samples: 2}
  - {row_id: 03e39263fec2024b-2ca4eb94, arm: baseline, workload: fixed, measure: steady, concurrency: 4, gpus: 1, status: ok,
    valid: true, completed: 383, output_throughput: 169.92, median_ttft_ms: 41.27, checks_passed: true, samples: 19}
  evals:
  - {row_id: 86eaf2454c8fbeda-83a765e9, eval: eos, status: ok, questions: 4, score: 1.0}
  boots: []
8620305_tuning:
  points:
  - {row_id: 003fe675d2f65ae3-a1e990d1, arm: baseline, workload: fixed, measure: count, concurrency: 2, gpus: 2, status: ok,
    valid: true, completed: 8, output_throughput: 293.43, median_ttft_ms: 6.2, checks_passed: true, samples: 0}
  - {row_id: e1f6234d129ef327-53471e06, arm: baseline, workload: fixed, measure: count, concurrency: 2, router: native, gpus: 3,
    status: ok, valid: true, completed: 8, output_throughput: 291.75, median_ttft_ms: 6.26, checks_passed: true, samples: 0}
  evals:
  - {row_id: 3223041411bcc850-fc0bd152, eval: eos, status: ok, questions: 4, score: 1.0}
  - {row_id: 5bc5f5c5d3fc7d61-06d04987, eval: eos, status: ok, questions: 4, score: 1.0}
  boots:
  - {boot_id: 59ef2177022cdd59-512e3be5, status: ok}
  - {boot_id: 50038264219bf503-ea78647c, status: ok}
