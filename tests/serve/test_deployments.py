"""Deployments of stand-ins, under the real scheduler."""

import threading

import pytest

from tests.cluster.sweeps import command_of, kill, matching
from tests.serve.booting import LocalCluster, Watcher, marked, quickstart, schedule

SPLIT = [f"+grid.small.{key}" for key in ("prefill.replicas=2", "prefill.tp=2", "decode.tp=4")]


def deployment(folder, *overrides, **options):
    services = ["+recipe.mark.when.role=[router,discovery]", f"+recipe.mark.env.MARK={folder}"]
    return quickstart(folder, "engine=vllm", "hardware=gb200", "osl=4", *services, *overrides, **options)


def test_a_deployment_across_nodes_is_measured_graded_and_resumed(tmp_path):
    plan = deployment(tmp_path, *SPLIT, "router=dynamo", "concurrency=2", "eval=eos")
    results = schedule(plan)

    [row], [grade] = results.points, results.evals
    assert (row["status"], grade["status"], row["cache_reset"], row["nodes"]) == ("ok", "ok", "ok", 2)
    assert row["output_throughput_per_gpu"] == pytest.approx(row["output_throughput"] / 8)
    assert row["workers"] == plan.points[0].columns()["workers"]
    assert len(row["deployment_commands"]) == 5
    logs = {path.suffixes[0] for path in (tmp_path / "logs").iterdir()}
    assert logs == {".prefill1", ".prefill2", ".decode1", ".router", ".discovery"}
    assert not marked(tmp_path)
    assert len(schedule(plan).boots) == 1


@pytest.mark.parametrize(("nodes", "used", "is_packed"), [(3, 3, False), (2, 2, True)])
def test_workers_are_spread_unless_the_cluster_has_too_few_nodes(tmp_path, nodes, used, is_packed):
    plan = deployment(tmp_path, *SPLIT, "+grid.small.spread_workers=true", "concurrency=1")
    cluster, watcher = LocalCluster(*[{}] * nodes, gpus=4, gpu_type="GB200"), Watcher()
    [row] = schedule(plan, cluster, watcher).points
    assert (row["status"], row["spread_workers"], row["packed"]) == ("ok", "by_worker", is_packed)
    assert row["nodes"] == len(row["node"].split(",")) == used
    assert any("too few nodes" in warning for warning in row["warnings"]) == is_packed
    assert any("will be packed into 2" in line for line in watcher.lines) == is_packed


def test_each_node_of_a_data_parallel_worker_behind_dynamo_is_awaited_and_reset(tmp_path):
    row = [f"+grid.small.{key}" for key in ("tp=8", "ep=8", "dp_attention=true")]
    [row] = schedule(deployment(tmp_path, *row, "router=dynamo", "concurrency=1")).points
    assert (row["status"], row["cache_reset"], len(row["workers"])) == ("ok", "ok", 1)
    answering = [each["name"] for each in row["deployment_processes"] if each["url"]]
    assert answering == ["discovery", "worker1", "worker1.rank1", "router"]


def test_the_router_starts_only_once_the_slowest_worker_is_healthy(tmp_path):
    slow = ["+grid.small.decode.env.SWEEP_STAND_IN=boot_s=1.5"]
    started = {}

    def note_the_starts(row):
        for text in ("kv_consumer", "launch_router"):
            started[text] = matching(marked(tmp_path), text)[0].create_time()

    plan = deployment(tmp_path, *SPLIT, *slow, "concurrency=1", fault=None)
    schedule(plan, watcher=Watcher(on_saved=note_the_starts))
    assert started["launch_router"] - started["kv_consumer"] > 1.4


def test_a_router_that_never_lists_its_workers_does_not_get_a_boots_time(tmp_path):
    stuck = ["+recipe.mark.env.SWEEP_STAND_IN=boot_s=600", "timeouts.router_s=1", "concurrency=1"]
    [row] = schedule(deployment(tmp_path, *SPLIT, *stuck, fault=None)).points
    assert row["status"] == "boot_timeout" and row["log"].endswith(".router.log")
    assert row["error"].startswith(
        "The router on virtual-gb200-0 did not list all of its healthy workers after 1 s "
        "(timeouts.router_s). Its log says: Simulated"
    )
    assert not marked(tmp_path)


def test_a_worker_that_cannot_boot_is_named_and_stops_the_others(tmp_path):
    broken = ["+grid.small.decode.env.SWEEP_STAND_IN=die_at_boot=3"]
    results = schedule(deployment(tmp_path, *SPLIT, *broken, fault=None))
    assert [row["status"] for row in results.points] == ["boot_failed"] * 3
    row = results.points[0]
    assert row["error"].startswith("Worker decode1 on virtual-gb200-0 exited with status 3 while booting")
    assert "CUDA graph capture failed" in row["error"] and row["log"].endswith(".decode1.log")
    assert len(results.boots) == 1 and not marked(tmp_path)


@pytest.mark.parametrize(
    ("victim", "status", "name"),
    [
        ("kv_producer", "worker_died", "prefill1"),
        ("launch_router", "router_died", "router"),
    ],
)
def test_a_part_that_is_killed_under_load_fails_that_point_alone(tmp_path, victim, status, name):
    def strike_during_the_next_point(row):
        if row["concurrency"] == 1:
            threading.Timer(0.3, kill, [matching(marked(tmp_path), victim)]).start()

    rows = ["+grid.small.prefill.tp=2", "+grid.small.decode.tp=2", "concurrency=[1,8,2]", "num_requests=8"]
    plan = deployment(tmp_path, *rows, "+recipe.mark.env.SWEEP_STAND_IN='freeze_at=8'")  # so that it lasts
    results = schedule(plan, watcher=Watcher(on_saved=strike_during_the_next_point))

    *served, failed = sorted(results.points, key=lambda row: row["concurrency"])
    assert [row["status"] for row in (*served, failed, *results.boots)] == ["ok", "ok", status, status, "ok"]
    assert f"{name} on virtual-gb200-0 exited with status -9. Its log says: Simulated" in failed["error"]
    assert failed["log"].endswith(f".{name}.log")
    assert [command_of(process) for process in marked(tmp_path)] == []
