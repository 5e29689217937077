"""The real command on embedded Ray, with real kills."""

import os
import re
import shutil
import signal
import socket
import tempfile
from pathlib import Path

import httpx
import pytest

from tests.cluster.sweeps import STAND_IN, SWEEP, Drill, command_of, drill, kill, matching, until


@pytest.fixture
def ray_folder(monkeypatch):
    folder = tempfile.mkdtemp(dir="/tmp")  # short enough for sockets
    monkeypatch.setenv("RAY_TMPDIR", folder)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    yield Path(folder)
    shutil.rmtree(folder)


@pytest.fixture
def rehearse(tmp_path, ray_folder):
    yield lambda *overrides: Drill(tmp_path, "cluster=rehearsal", *overrides)
    kill(Drill(tmp_path).processes())


@pytest.fixture
def closed_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def statuses(rows):
    return [row["status"] for row in rows]


@pytest.mark.slow
def test_a_fresh_boot_serves_the_rest_whatever_ray_address_says(rehearse, closed_address):
    run = rehearse("+grid.later={tp:4,isl:32,osl:16,concurrency:1}", "+server.env.SWEEP_STAND_IN=die_at=4")
    run.start(env={"RAY_ADDRESS": closed_address}).finish(1)

    points = run.results.points
    assert [(row["concurrency"], row["status"]) for row in points if row["status"] != "ok"] == [
        (4, "server_died")
    ]
    assert len(points) == 4 and len({row["boot_id"] for row in points}) == 2
    assert not any(row["node_shared"] for row in points)


@pytest.mark.slow
def test_the_loss_of_one_rank_stops_both_and_fails_one_point(rehearse):
    run = rehearse("hardware=gb300", "grid.short.tp=8", "osl=120").start()
    run.wait_for_points(1)
    ranks = matching(run.processes(), STAND_IN)
    assert len({command_of(rank).partition("--master-port ")[2].split()[0] for rank in ranks}) == 1
    kill(matching(ranks, "--node-rank 1"))
    run.finish(1)

    results = run.results
    assert sorted(statuses(results.points)) == ["ok", "ok", "rank_died"]
    assert statuses(results.boots) == ["rank_died", "ok"]
    assert {row["node"] for row in results.points} == {"virtual-gb300-0,virtual-gb300-1"}
    second_log = (run.results_dir / results.boots[0]["log"]).with_suffix(".rank1.log")
    assert "--node-rank 1" in second_log.read_text()
    assert len(ranks) == 2 and not matching(run.processes(), STAND_IN)


def test_ctrl_c_saves_what_is_finished_and_cleans_up(rehearse, ray_folder):
    run = rehearse("osl=100", "concurrency=1..64", "repeats=3").start()
    run.wait_for_points(2)
    os.killpg(run.process.pid, signal.SIGINT)
    run.finish(130)

    assert not matching(run.processes(), STAND_IN)
    results = run.results
    assert len(results.points) >= 2 and set(statuses(results.points)) == {"ok"}
    assert statuses(results.boots) == ["interrupted"] * 2
    assert all(row["node_shared"] for row in results.points)
    assert (run.results_dir / "report.md").exists()
    until(lambda: not run.processes(), "Ray to end", wait_s=30)
    assert not list(ray_folder.iterdir())


@pytest.mark.parametrize("named", [False, True])
def test_with_no_cluster_to_join_the_command_says_so(tmp_path, ray_folder, closed_address, named):
    run = Drill(tmp_path, "cluster=ray").start(env={"RAY_ADDRESS": closed_address} if named else {})
    run.finish(2, wait_s=60)
    assert (f"Cannot reach a Ray cluster at {closed_address}" if named else "no Ray cluster") in run.output


def test_serve_keeps_one_server_up_until_it_is_stopped(rehearse):
    run = rehearse("repeats=2")
    run.start(command=(*SWEEP, "serve"))
    url = until(
        lambda: re.search(r"simulated server is up at (\S+) on virtual-b200-0", run.output), "the URL"
    )[1]
    assert httpx.get(f"{url}/health").is_success
    [server] = matching(run.processes(), STAND_IN)
    assert server.nice() == os.nice(0)
    assert " ".join(drill(*run.overrides).works[0].server.argv) in command_of(server)
    run.process.terminate()
    run.finish(143)
    assert not matching(run.processes(), STAND_IN)
    assert not run.results_dir.exists()


def test_serve_lists_the_servers_when_several_are_selected(cli):
    status, _, err = cli("serve", "+exp=minimax_m3_mtp", "hardware=b200", "+only.tp=4")
    assert status == 2
    assert "select 6" in err and "  TP4+EP4+DPA" in err


def test_a_bug_of_ours_on_a_node_is_reported_as_ours_with_its_traceback(rehearse, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if any('default_worker' in w for w in sys.orig_argv):\n"
        "    import sweep.runtimes.staging\n"
        "    sweep.runtimes.staging.StandIn = lambda **settings: 1 / 0\n"
    )
    run = rehearse().start(env={"PYTHONPATH": str(tmp_path)})
    run.finish(1)
    [(status, error, log)] = {(row["status"], row["error"], row["log"]) for row in run.results.points}
    assert status == "runner_error" and "bug of its own" in error and "ZeroDivisionError" in error
    assert "staging.py" in (run.results_dir / log).read_text()
    assert "node_lost" not in run.output
