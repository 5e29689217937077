"""Real engines behind their real routers, on the CPU."""

import subprocess

import pytest

from sweep.store.results import Results
from tests.cluster.network import Network
from tests.cluster.sweeps import SWEEP
from tests.engines.sweeps import SMALL, assert_counts_are_the_servers_own, sweep

pytestmark = pytest.mark.timeout(1500)

FAST = ("+server.args.dtype=float32", "+server.env.OMP_NUM_THREADS=1", "concurrency=2")
ROWS = """
defaults: [quickstart]
grid:
  small: {replicas: 2}
  split: {prefill: {replicas: 1}, decode: {replicas: 1}}
"""


@pytest.mark.engines
def test_two_sglang_replicas_share_the_load_behind_sglangs_router(tmp_path):
    [row] = sweep(tmp_path, "+exp=quickstart", *SMALL, *FAST, "+grid.small.replicas=2").points
    assert_counts_are_the_servers_own(row)
    assert (row["request_shares"], row["cache_reset"][:2]) == ([0.5, 0.5], "ok")
    assert "sglang-router==" in row["engine_build"]


@pytest.mark.deployments
@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_kv_is_transferred_and_the_text_equals_an_undivided_servers(engine, tmp_path, conf, vllm_cpu):
    own = [*vllm_cpu, "+server.env.VLLM_CPU_OMP_THREADS_BIND=nobind"] if engine == "vllm" else []
    words = [f"--config-dir={conf(exp__both=ROWS)}", "+exp=both", *SMALL, *FAST, *own, "eval=eos"]
    words.append(f"results_dir={tmp_path / 'results'}")
    subprocess.run([*SWEEP, "stage", *words], check=True)
    with Network() as network:  # Mooncake and UCX listen on every interface
        assert network.start(*SWEEP, *words, env={"HF_HUB_OFFLINE": "1"}).wait() == 0
        network.assert_gone("")

    results = Results.open(tmp_path / "results")
    replicas, split = sorted(results.points, key=lambda row: row["grid_row"])
    for row in (replicas, split):
        assert_counts_are_the_servers_own(row)
    assert replicas["request_shares"] == [0.5, 0.5]
    assert (split["kv_transfers"], split["kv_transfer_failures"]) == (4, 0) and split["kv_transfer_gb"] > 0
    undivided, divided = ([answer["reply"] for answer in results.answers(row)] for row in results.evals)
    assert divided == undivided and all(divided)
