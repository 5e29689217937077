"""Where each engine's flags put offloaded KV, and how much of a node's memory that takes."""

import json
from dataclasses import replace

import pytest

from sweep.cluster.nodes import nodes_of, room_problems
from sweep.cluster.placement import job_for, place_in_turn
from sweep.engines import get_engine
from sweep.engines.base import Layout, Offload
from sweep.node.facts import cgroup_memory_limits
from sweep.plan.plan import make_plan
from tests.cluster.test_nodes import facts

GIB = 2**30
EXTERNAL = Offload(is_external=True)


def connector(name, **settings):
    return {"kv_connector": f"{name}Connector", "kv_connector_extra_config": settings}


@pytest.mark.parametrize(
    ("config", "offload"),
    [
        (None, None),
        (connector("Nixl"), None),
        (connector("Offloading", cpu_bytes_to_use=8e9), Offload(2 * 10**9)),
        (json.dumps(connector("Offloading", cpu_bytes_to_use=8 * GIB)), Offload(2 * GIB)),
        (connector("SimpleCPUOffload"), Offload(2 * GIB)),
        (connector("SimpleCPUOffload", cpu_bytes_to_use_per_rank=GIB), Offload(GIB)),
        (connector("Offloading", cpu_bytes_to_use=4, secondary_tiers=[{"type": "fs"}]), Offload(1, True)),
        (connector("Multi", connectors=[connector("Nixl"), connector("SimpleCPUOffload")]), Offload(2 * GIB)),
        (connector("MooncakeStore"), EXTERNAL),
        ({"kv_connector": "LMCacheConnectorV1"}, EXTERNAL),
    ],
)
def test_vllms_connectors(config, offload):
    flags = {"kv-transfer-config": config} if config else {}
    assert get_engine("vllm").offload(flags, Layout(tp=4)) == offload


@pytest.mark.parametrize(
    ("engine", "flags", "offload"),
    [
        ("vllm", {"kv-offloading-size": 100}, Offload(100 * GIB)),
        ("vllm", {"kv-offloading-size": 100, "kv-offloading-backend": "lmcache"}, EXTERNAL),
        (
            "vllm",
            {
                "kv-transfer-config.kv_connector": "OffloadingConnector",
                "kv-transfer-config.kv_connector_extra_config.cpu_bytes_to_use": "80G",
            },
            Offload(80 * GIB),
        ),
        ("sglang", {"hicache-size": 100}, None),
        ("sglang", {"enable-hierarchical-cache": True}, Offload()),
        ("sglang", {"enable-hierarchical-cache": True, "hicache-size": 100}, Offload(100 * 10**9)),
        ("sglang", {"enable-hierarchical-cache": True, "hicache-storage-backend": "file"}, EXTERNAL),
    ],
)
def test_each_rank_of_dp_attention_takes_the_whole_budget(engine, flags, offload):
    assert get_engine(engine).offload(flags, Layout(tp=4, dp_attention=True)) == offload


def test_vllm_has_a_cache_to_reset_if_it_offloads_with_prefix_caching_off():
    off, vllm = {"enable-prefix-caching": False}, get_engine("vllm")
    assert not vllm.has_prefix_cache(off) and vllm.has_prefix_cache(off | {"kv-offloading-size": 1})


def agentic(gib, *overrides):
    """The shipped experiment, whose row `b200_tp4_dram` asks for 1,499 GiB, and a node with this much."""
    load = ("workload=fixed", "isl=64", "osl=16")
    plan = make_plan(["+exp=minimax_m3_agentic", "hardware=b200", *load, *overrides])
    return plan, nodes_of(replace(facts(), memory=gib * GIB), plan)


def test_a_budget_beyond_the_nodes_memory_is_refused_but_can_be_rehearsed():
    plan, nodes = agentic(1000)
    [problem] = room_problems(nodes, plan)
    assert "4 x b200 offloads KV to 1,499 GiB" in problem.what and "rack1 has 1,000 GiB" in problem.what
    for plan, nodes in (agentic(1600), agentic(1000, "cluster=rehearsal")):
        assert list(room_problems(nodes, plan)) == []


@pytest.mark.parametrize(("gib", "beside"), [(3000, 0), (4000, 1499 * GIB)])
def test_two_servers_share_a_node_only_if_their_offloaded_kv_fits(gib, beside):
    plan, nodes = agentic(gib, "repeats=2")
    halves = [job_for([work], exclusive=False) for work in plan.works if work.server.gpus == 4]
    queue = sorted(halves, key=lambda job: -job.memory)
    assert [placement.job.memory for placement in place_in_turn(queue, nodes, [])] == [1499 * GIB, beside]
    first = place_in_turn(queue[:1], nodes, [])
    assert [placement.job.memory for placement in place_in_turn(queue[1:], nodes, first)] == [beside]


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("0::/slurm/job_1/step_0", {"slurm/job_1/memory.max": 64, "slurm/job_1/step_0/memory.max": "max"}),
        ("0::/", {"memory.max": 64}),
        ("5:cpuset:/pod\n4:memory:/pod", {"memory/pod/memory.limit_in_bytes": 64}),
    ],
)
def test_a_jobs_own_memory_limit_is_found(tmp_path, group, files):
    texts = {f"sys/fs/cgroup/{name}": limit for name, limit in files.items()} | {"proc/self/cgroup": group}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(cgroup_memory_limits(tmp_path)) == [64]
