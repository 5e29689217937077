"""Whole sweeps from nothing: an empty image store, an empty cache, and a registry and a hub on loopback."""

import ctypes
import json
import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sweep.plan.plan import make_plan
from tests.cluster.network import Cluster, Network
from tests.cluster.sweeps import ROOT, SWEEP, Drill, kill, matching
from tests.containers.nodes import FreshNode
from tests.containers.registry import MOUNTS, Registry
from tests.serve.hub import Hub, toy_checkpoint

pytestmark = pytest.mark.podman
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BORROWED = f"+server.mounts={shlex.join(MOUNTS)}"

SHRUNK = (
    "load.output_bounds=[0.004,0.004]",
    "load.input_bounds=[0.02,0.02]",
    "load.requests_per_user=1",
    "load.warmups_per_user=0",
)
NARROW = ("+only.tp=8", "+only.ep=1", "+only.isl=8192", "+only.concurrency=64")


@pytest.fixture
def network():
    with Network() as namespace:
        yield namespace


@pytest.fixture
def registry(network, tmp_path):
    with Registry(tmp_path / "registry", network.enter) as running:
        yield running


@pytest.fixture
def hub(network):
    def listen():
        """A socket stays in the namespace of the thread that made it."""
        with Path(network.enter[1].removeprefix("--net=")).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        return Hub()

    with ThreadPoolExecutor(1) as thread, thread.submit(listen).result() as running:
        network.env |= {"HF_ENDPOINT": running.url, "HF_HUB_OFFLINE": "0"}
        yield running


def logs_of(run):
    return [log.read_text() for log in run.results_dir.glob("logs/*.log")]


def builds_of(run):
    return {(row["concurrency"], row["engine_build"]) for row in run.results.points}


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["podman", "enroot"])
def test_a_nightly_sweep_follows_its_tag_and_a_resumed_one_keeps_its_image(
    tool, network, registry, hub, new_node, tmp_path
):
    node = new_node(registry)
    commit = hub.push(MODEL, toy_checkpoint())
    image = f"+server.image={registry.host}/team/engine:nightly"
    common = ("hardware=cpu", "grid.short.tp=1", f"runtime={tool}", image, BORROWED, "timeouts.stop_s=1")

    def start(run, *overrides):
        return run.start(*overrides, command=(*network.enter, *SWEEP), env=network.env | node.env)

    [first] = registry.push("team/engine:nightly", "1")
    monday = Drill(tmp_path / "monday", *common)
    start(monday, "grid.short.concurrency=1").finish()
    assert builds_of(monday) == {(1, first)}
    assert {(row["runtime"], row["simulated"]) for row in monday.results.points} == {(tool, False)}

    [second] = registry.push("team/engine:nightly", "2")
    [snapshot] = node.cache.glob(f"*/models--*/snapshots/{commit}")
    assert (snapshot / "config.json").is_symlink()
    tuesday = Drill(tmp_path / "tuesday", *common, f"+weights.{MODEL}={snapshot}")
    start(tuesday, "grid.short.concurrency=1").finish()
    assert builds_of(tuesday) == {(1, second)}
    assert any("version 2 of" in log and f"Read the weights of {snapshot}" in log for log in logs_of(tuesday))

    start(monday, "grid.short.concurrency=[1,2]").finish()
    assert builds_of(monday) == {(1, first), (2, first)}
    assert len(monday.history()) == 2 and f"at {first}" in monday.output
    [checked_at] = {row["image_checked_at"] for row in monday.results.points}
    assert checked_at < tuesday.results.points[0]["image_checked_at"]

    start(monday, "grid.short.concurrency=[1,2]", "refresh_images=true").finish()
    assert builds_of(monday) == {(1, second), (2, second)}

    registry.stop()
    start(wednesday := Drill(tmp_path / "wednesday", *common), "grid.short.concurrency=1").finish(status=1)
    assert [row["status"] for row in wednesday.results.points] == ["setup_failed"]
    network.assert_gone("tests.containers.engine")


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["podman"])
def test_a_container_runs_a_checkouts_snapshot(network, registry, hub, new_node, tmp_path):
    node, package = new_node(registry), tmp_path / "checkout/vllm"
    hub.push(MODEL, toy_checkpoint())
    registry.push("team/engine:1", "1")
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(
        f"import sys; sys.path.append({str(ROOT)!r}); print('From', __file__)"
    )
    (package / "__main__.py").write_text("from sweep.rehearsal import server as stand_in; stand_in.main()")
    run = Drill(
        tmp_path / "run",
        *("hardware=cpu", "grid.short.tp=1", "concurrency=1", "runtime=podman", BORROWED),
        *(f"+server.image={registry.host}/team/engine:1", f"server.source={package.parent}"),
        "server.command=python3 -m vllm",
    )
    run.start(command=(*network.enter, *SWEEP), env=network.env | node.env).finish()
    [row], [log] = run.results.points, logs_of(run)
    assert f"From {node.cache}/sources/{row['engine_build'].partition(' + source ')[2]}/vllm/" in log


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["podman"])
def test_no_container_outlives_a_killed_actor(network, registry, hub, new_node, tmp_path):
    node = new_node(registry)
    hub.push(MODEL, toy_checkpoint())
    registry.push("team/engine:1", "1")
    run = Drill(
        tmp_path / "run",
        *("hardware=cpu", "grid.short.tp=1", "osl=100", "runtime=podman", BORROWED, "timeouts.stop_s=1"),
        f"+server.image={registry.host}/team/engine:1",
        "+server.env.SWEEP_STAND_IN=stubborn_child=1",
    )
    run.start(command=(*network.enter, *SWEEP), env=network.env | node.env).wait_for_points(1)
    assert node.ask("ps", "--format={{.Names}}").startswith("sweep-")
    kill(matching(network.processes(), "ray::ServerActor"))
    run.finish()
    registry.stop()
    network.assert_gone("")

    assert node.ask("ps", "--all", "--quiet") == ""
    run.assert_each_point_once()
    assert [boot["status"] for boot in run.results.boots] == ["node_lost", "ok"]


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["podman"])
def test_images_are_bisected_and_only_those_that_boot_are_pulled(network, registry, hub, new_node, tmp_path):
    node = new_node(registry)
    hub.push(MODEL, toy_checkpoint())
    images = [f"{registry.host}/team/engine:{night}" for night in range(9)]
    for night in set(range(9)) - {4}:  # that one has been deleted
        registry.push(f"team/engine:{night}", f"{night} slow" if night >= 7 else str(night))
    small = ("hardware=cpu", "grid.short.tp=1", "concurrency=1", "num_requests=2", "warmup_requests=0")
    run = Drill(tmp_path / "run", *small, "runtime=podman", BORROWED, "timeouts.stop_s=1")
    command = (*network.enter, *SWEEP, "bisect", "--images", *images)
    run.start(command=command, env=network.env | node.env).finish()

    assert run.output.endswith(f"The first bad image is {images[7]}.\n")
    assert {row["arm"] for row in run.results.points if row["status"] == "setup_failed"} == {"4"}
    booted = {boot["image"] for boot in run.results.boots}
    assert len(node.ask("images", "--quiet").split()) == len(booted) < 8


def give_stand_in_gpus(network, folder):
    """Podman finds GPUs in a CDI file. Each of these only sets a variable in the container that gets it."""
    devices = [{"name": str(n), "containerEdits": {"env": [f"STAND_IN_GPU_{n}=1"]}} for n in range(8)]
    folder.mkdir()
    (folder / "gpus.json").write_text(
        json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices})
    )
    mount = 'mkdir -p /run/cdi && mount --bind "$0" /run/cdi && exec "$@"'
    network.enter = (*network.enter, "unshare", "--mount", "sh", "-c", mount, str(folder))


def path_with_podman_alone(folder):
    """runtime=container would prefer another tool, and only Podman can be given stand-in GPUs."""
    folder.mkdir()
    found = {file.name: file for place in reversed(os.get_exec_path()) for file in Path(place).glob("*")}
    for name in found.keys() - {"enroot", "docker"}:
        (folder / name).symlink_to(found[name])
    return str(folder)


@pytest.mark.timeout(1200)
def test_minimax_m3_mtp_runs_to_the_end_from_fresh_nodes(network, registry, hub, tmp_path):
    """It runs one server on each GPU type. With SWEEP_TEST_WHOLE_GRID=1, it runs all 24."""
    network.env["PATH"] = path_with_podman_alone(tmp_path / "bin")
    [digest] = registry.push("vllm/vllm-openai:minimax-m3", "1")
    checkpoints = ("MiniMaxAI/MiniMax-M3-MXFP8", "Inferact/MiniMax-M3-EAGLE3")
    revisions = {name: hub.push(name, toy_checkpoint()) for name in checkpoints}
    questions = "\n".join(json.dumps({"question": f"{n} + {18 - n}?", "answer": "#### 18"}) for n in range(8))
    for name in ("train.jsonl", "test.jsonl"):
        (tmp_path / name).write_text(questions)
    whole = bool(os.environ.get("SWEEP_TEST_WHOLE_GRID"))
    words = [
        *("+exp=minimax_m3_mtp", BORROWED, "+server.env.SWEEP_STAND_IN=token_ms=0", "timeouts.stop_s=1"),
        *(f"+eval.gsm8k_inferencex.data={tmp_path}", "cluster.nodes=2", *SHRUNK, *(() if whole else NARROW)),
    ]
    run = Drill(tmp_path / "run")
    run.words = [*words, f"results_dir={run.results_dir}"]
    give_stand_in_gpus(network, tmp_path / "cdi")
    with (
        FreshNode("podman", tmp_path / "b200", registry) as b200,
        FreshNode("podman", tmp_path / "b300", registry) as b300,
    ):
        network.env |= b200.env
        cluster = Cluster(network)
        join = ("--join", cluster.env["RAY_ADDRESS"], "--num-gpus=8", "--labels=ray.io/accelerator-type=B300")
        network.start(sys.executable, "-m", "sweep.cluster.node", *join, env=cluster.env | b300.env)
        cluster.sweep(run).finish(wait_s=1100)
        cluster.stop()
        assert [len(node.ask("images", "--quiet").split()) for node in (b200, b300)] == [1, 1]

    plan, results = make_plan(words), run.results
    assert len(results.boots) == len(plan.works) == (24 if whole else 2)
    assert {row["point_id"] for row in results.points} == {point.id for point in plan.points}
    origins = {
        (row["status"], row["runtime"], row["engine_build"]) for row in (*results.points, *results.evals)
    }
    assert results.evals and origins == {("ok", "podman", digest)}
    assert all(dict(row["revisions"]) == revisions for row in results.points)
    given = [
        log for log in logs_of(run) if all(f"Read the weights of {name}." in log for name in checkpoints)
    ]
    counts = sorted(int(log.partition("It was given ")[2].split()[0]) for log in given)
    assert counts == sorted(work.server.gpus for work in plan.works)
    assert (run.results_dir / "report.html").exists()
