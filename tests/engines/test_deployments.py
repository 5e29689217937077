"""Real engines behind their real routers, on the CPU."""

import json
import os
import re
import subprocess
import time
from contextlib import contextmanager

import pytest

from sweep.analysis.validity import is_spoiled
from sweep.engines.routers import dynamo
from sweep.store.results import Results
from tests.cluster.network import Cluster, Network, require
from tests.cluster.sweeps import SWEEP, matching, until
from tests.engines.sweeps import SMALL, assert_counts_are_the_servers_own, sweep
from tests.engines.test_image_parsers import VLLM_BEHIND_DYNAMO
from tests.serve.pasting import blocks_of, pasted, url_in

pytestmark = pytest.mark.timeout(1500)

FAST = ("+server.args.dtype=float32", "+server.env.OMP_NUM_THREADS=1", "concurrency=2")
ROWS = """
defaults: [quickstart]
grid:
  small: {replicas: 2}
  split: {prefill: {replicas: 1}, decode: {replicas: 1}}
"""


@contextmanager
def on_two_nodes(folder, *overrides, gpus=1):
    """Starts a sweep, and waits for it on leaving. Each node declares so few GPUs that both are needed."""
    words = [
        "+exp=quickstart",
        *SMALL,
        *FAST,
        f"hardware.cpu.gpus_per_node={gpus}",
        *overrides,
        f"results_dir={folder}",
    ]
    subprocess.run([*SWEEP, "stage", *words], check=True)
    with Network() as near, Network() as far:
        near.env["HF_HUB_OFFLINE"] = "1"
        near.plug_in(far)
        for node in (near, far):  # UCX looks for a node's network devices in /sys
            node.enter += ("unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh")
        cluster = Cluster(near, (f"--num-gpus={gpus}", "--labels=ray.io/accelerator-type=cpu"))
        cluster.add(network=far)
        run = near.start(*SWEEP, *words, "cluster=ray", "+cluster.nodes=2", env=cluster.env)
        yield run, near, far
        assert run.wait() == any(map(is_spoiled, Results.open(folder).points))  # the nodes share their CPUs
        cluster.stop()


@pytest.mark.slow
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
    assert split["kv_transfer_gb"] / split["duration"] / 2 < split["kv_transfer_gb_per_s"] < 100
    undivided, divided = ([answer["reply"] for answer in results.answers(row)] for row in results.evals)
    assert divided == undivided and all(divided)


@pytest.mark.deployments
def test_pasting_a_reports_commands_starts_sglangs_replicas_and_router(tmp_path):
    sweep(tmp_path, "+exp=quickstart", *SMALL, *FAST, "+grid.small.replicas=2")
    script, loads = blocks_of(tmp_path)
    request = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "prompt": "One, two, three,", "temperature": 0}
    ask = [f"{url_in(loads)}/v1/completions", "--json", json.dumps(request | {"max_tokens": 2})]
    with Network() as network:
        with pasted(script, os.environ, network.enter):
            until(lambda: network.curl(*ask)[0] == 200, "an answer from the router", wait_s=400)
            assert json.loads(network.curl(*ask)[1])["choices"][0]["text"] == " four,"
            assert len(matching(network.processes(), "sglang.launch_server")) == 2
        network.assert_gone("")


@pytest.mark.deployments
@pytest.mark.parametrize(
    ("engine", "routes", "refusal", "cached_of_prefix"),
    [
        ("vllm", ["/reset_prefix_cache", "/collective_rpc", "/pause", "/server_info"], 403, 128),
        (
            "sglang",
            ["/flush_cache", "/update_weights_from_disk", "/pause_generation", "/server_info"],
            401,
            160,
        ),
    ],
)
def test_a_worker_on_another_node_obeys_only_the_runner(
    engine, routes, refusal, cached_of_prefix, tmp_path, vllm_cpu
):
    own = [*vllm_cpu, "+server.env.VLLM_CPU_OMP_THREADS_BIND=nobind"] if engine == "vllm" else []
    prefix = ["concurrency=1", "isl=320", "load.shared_prefix_fraction=0.5", "warmup_requests=2"]
    with on_two_nodes(tmp_path, *own, *prefix, "+grid.small.replicas=2") as (run, near, far):

        def exposed_worker():
            assert run.poll() is None
            for here, there in ((near, far), (far, near)):
                if here.curl(f"http://{there.address}:20000/health")[0] == 200:
                    return here, f"http://{there.address}:20000"
            time.sleep(0.5)
            return None

        stranger, url = until(exposed_worker, "a worker on the network", wait_s=600)
        assert [stranger.curl(url + route, "--json", "{}")[0] for route in routes] == [refusal] * len(routes)

    [row] = Results.open(tmp_path).points
    assert_counts_are_the_servers_own(row)
    assert (row["nodes"], row["request_shares"], row["cache_reset"][:2]) == (2, [0.5, 0.5], "ok")
    # Each worker has had the prefix in the warm-up, yet only its second timed request finds it.
    assert row["prefix_cache_hit_tokens"] == pytest.approx(2 * cached_of_prefix, abs=8)


@pytest.mark.deployments
@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_kv_passes_between_guarded_workers_on_two_nodes(engine, tmp_path, vllm_cpu):
    own = [*vllm_cpu, "+server.env.VLLM_CPU_OMP_THREADS_BIND=nobind"] if engine == "vllm" else []
    own.append("+server.env.UCX_NET_DEVICES=near,far")
    with on_two_nodes(tmp_path, *own, "+grid.small.prefill.tp=1", "+grid.small.decode.tp=1"):
        pass
    [row] = Results.open(tmp_path).points
    assert_counts_are_the_servers_own(row)
    assert (row["nodes"], row["kv_transfers"], row["kv_transfer_failures"]) == (2, 4, 0)
    logs = "".join(log.read_text() for log in tmp_path.glob("logs/*"))
    assert not re.findall(r'.*HTTP/1.1" 40[13]', logs)  # the guards refuse the router nothing


@pytest.fixture
def vllm_behind_dynamo(monkeypatch):
    """The CPU's build is laid over vLLM's own, as Dynamo imports a torchvision that needs CUDA's torch."""
    require("etcd")
    monkeypatch.delenv("UV_FIND_LINKS", raising=False)
    packages = dynamo.tested_packages(dynamo.TESTED_RELEASES[-1], "vllm")
    packages += [f"vllm-cpu=={VLLM_BEHIND_DYNAMO}", "nixl==1.5.2", "nixl-cu13==1.5.2"]
    env = ("VLLM_TARGET_DEVICE=cpu", "VLLM_CPU_KVCACHE_SPACE=1", "VLLM_CPU_OMP_THREADS_BIND=nobind")
    return [
        *("engine=vllm", "router=dynamo", f"server.requirements=vllm=={VLLM_BEHIND_DYNAMO}"),
        *(f"server.packages={' '.join(packages)}", "+server.args.enforce-eager=true"),
        *(f"+server.env.{each}" for each in (*env, "UCX_NET_DEVICES=near,far")),
    ]


@pytest.mark.deployments
def test_kv_passes_between_vllms_workers_behind_dynamo(tmp_path, vllm_behind_dynamo):
    """As in minimax_m3_disagg, the frontend has vLLM apply the chat template, and it sees no GPU."""
    frontend = ["+recipe.chat.when.role=router", "+recipe.chat.args.dyn-chat-processor=vllm"]
    split = ["+grid.small.prefill.tp=1", "+grid.small.decode.tp=1"]
    split.append("+server.args.kv-transfer-config.kv_role=kv_both")
    with on_two_nodes(tmp_path, *vllm_behind_dynamo, *frontend, *split, "eval=eos"):
        pass
    results = Results.open(tmp_path)
    [row], [grade] = results.points, results.evals
    assert_counts_are_the_servers_own(row)
    assert (row["nodes"], row["kv_transfers"], row["kv_transfer_failures"]) == (2, 4, 0)
    assert grade["status"] == "ok"


@pytest.mark.deployments
def test_both_nodes_of_a_data_parallel_worker_serve_behind_dynamo(tmp_path, vllm_behind_dynamo):
    with on_two_nodes(tmp_path, *vllm_behind_dynamo, "+grid.small.dp=4", gpus=2):
        pass
    [row] = Results.open(tmp_path).points
    assert_counts_are_the_servers_own(row)
    assert (row["nodes"], row["request_shares"], row["cache_reset"][:2]) == (2, [1.0], "ok")
    for log in ("worker1", "worker1.rank1"):
        assert "request received" in next(tmp_path.glob(f"logs/*.{log}.log")).read_text()
