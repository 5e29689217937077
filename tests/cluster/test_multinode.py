"""Real Ray clusters of separate raylets, with the stand-in server."""

import re
import time

import pytest

from tests.cluster.network import Cluster
from tests.cluster.soak import ACTOR, SPLIT, soak
from tests.cluster.sweeps import STAND_IN, SWEEP, Drill, is_alive, kill, matching, until

pytestmark = [pytest.mark.multinode, pytest.mark.timeout(600)]


def test_a_sweep_survives_the_loss_of_an_actor_a_node_and_the_driver(network, tmp_path):
    cluster = Cluster(network)
    cluster.add(2)
    run = cluster.sweep(Drill(tmp_path, "simulate=true", "repeats=12", "osl=80", "concurrency=[1,2,3,4,5,6]"))
    run.wait_for_points(2)
    kill(matching(network.processes(), ACTOR)[:1])
    until(lambda: "node_lost" in run.output, "the actor to be missed")
    cluster.kill_node(cluster.workers[0])
    until(lambda: " is gone." in run.output, "the node to be missed")
    assert run.process.poll() is None
    run.process.kill()
    run.process.wait()
    network.assert_gone(STAND_IN, ACTOR, wait_s=30)

    cluster.sweep(run).finish()

    run.assert_each_point_once()
    assert {row["status"] for row in run.history()} == {"ok"}
    assert len({row["node"] for row in run.results.points}) >= 2
    assert {tuple(row["gpu_ids"]) for row in run.results.points} == {tuple("0123"), tuple("4567")}
    assert "node_lost" in {boot["status"] for boot in run.results.boots}

    boots = len(run.results.boots)
    cluster.sweep(run).finish()
    assert len(run.results.boots) == boots
    cluster.stop()
    network.assert_gone("")
    assert not list(network.ray_folder.iterdir())


@pytest.mark.slow
def test_each_part_of_a_deployment_may_be_killed_under_load(network, tmp_path):
    cluster = Cluster(network)
    loads = ("osl=200", "num_requests=1", f"concurrency={list(range(1, 11))}")
    run = cluster.sweep(Drill(tmp_path, "simulate=true", SPLIT, "+only.grid_row=split", *loads))
    for victim in ("kv_producer", "kv_consumer", "launch_router", ACTOR):
        run.wait_for_points(1)
        boot = matching(network.processes(), STAND_IN)
        [target] = matching(network.processes(), victim)
        target.kill()
        assert len(boot) == 3
        until(lambda: not any(map(is_alive, boot)), "the other parts to stop")  # noqa: B023
    run.wait_for_points(1)
    run.process.kill()
    run.process.wait()
    network.assert_gone(STAND_IN, ACTOR, wait_s=30)

    cluster.sweep(run).finish(1)

    failed = [row for row in run.history() if row["status"] != "ok"]
    assert [(row["status"], row["log"].split(".")[-2]) for row in failed] == [
        ("worker_died", "prefill1"),
        ("worker_died", "decode1"),
        ("router_died", "router"),
    ]
    assert len(run.results.points) == len(run.history()) == 10
    assert "node_lost" in {boot["status"] for boot in run.results.boots}
    network.assert_gone(STAND_IN, ACTOR)


@pytest.mark.slow
def test_a_node_that_fails_every_boot_is_set_aside_and_its_work_moves(network, tmp_path):
    cluster = Cluster(network)
    cluster.add(SWEEP_STAND_IN="die_at_boot=1")
    run = cluster.sweep(Drill(tmp_path, "simulate=true", "repeats=8"))
    run.finish()

    run.assert_each_point_once()
    [broken] = re.findall(r"Node (\S+) is set aside", run.output)
    there = [boot["status"] for boot in run.results.boots if boot["node"] == broken]
    assert there in (["boot_failed"] * 2, ["boot_failed"] * 3)
    assert {row["status"] for row in run.history() if row["node"] == broken} == {"node_lost"}


@pytest.mark.slow
def test_dead_nodes_that_ray_still_lists_cost_no_attempt(network, tmp_path):
    cluster = Cluster(network)
    cluster.add(2)
    run = cluster.sweep(Drill(tmp_path, "simulate=true", "osl=150"), "+cluster.attempts=2")
    run.wait_for_points(1)
    for worker in list(cluster.workers):
        cluster.kill_node(worker)
    kill(matching(network.processes(), ACTOR))
    run.finish()
    run.assert_each_point_once()


@pytest.mark.slow
def test_a_sweep_stops_cleanly_although_its_head_went_first(network, tmp_path):
    """Slurm signals every process of a cancelled job at once."""
    cluster = Cluster(network)
    cluster.add()
    run = cluster.sweep(Drill(tmp_path, "simulate=true", "repeats=20", "osl=100"))
    run.wait_for_points(1)
    kill(process for process in network.processes() if process.name() in ("gcs_server", "raylet"))
    kill(matching(network.processes(), "ray::"))
    time.sleep(1)  # until the scheduler has asked for the nodes again
    run.process.terminate()
    run.finish(143, wait_s=30)  # when Slurm would kill it
    assert {row["status"] for row in run.results.points} == {"ok"}
    assert (run.results_dir / "report.md").exists()


def test_a_driver_without_the_token_or_off_the_cluster_is_refused(network, tmp_path):
    env, run = Cluster(network).env, Drill(tmp_path, "cluster=ray", "simulate=true")
    run.start(command=(*network.enter, *SWEEP), env=env | {"RAY_AUTH_TOKEN": "another"}).finish(2)
    assert "Cannot join" in run.output
    another_machine = ("unshare", "--pid", "--fork", "--mount-proc")
    run.start(command=(*network.enter, *another_machine, *SWEEP), env=env).finish(2)
    assert "is no node of the Ray cluster" in run.output


@pytest.mark.slow
def test_random_kills_lose_nothing(network, tmp_path):
    tally = soak(network, tmp_path, kills=6, seed=1)
    assert tally["points"] >= 96
