"""Watching a run: `status`, progress lines, the time left and the names of logs."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from argparse import ArgumentParser
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from sweep.cli.progress import Progress
from sweep.cli.run import run_plan
from sweep.cli.status import counts_and_times, status
from sweep.cluster.recorder import Recorder, log_name
from sweep.core.errors import Failure, Status, UsageError
from sweep.measure.measurer import Result
from sweep.plan.plan import make_plan
from sweep.store.directory import ResultsDirectory
from sweep.store.ledger import Ledger
from sweep.store.live import RunSnapshot, read_heartbeat, write_heartbeat
from tests.cluster.sweeps import CONF, ROOT, drill, until

SECRET = "hf_abcdefghij"
ORIGIN = {"node": "gpu7", "gpu_ids": ["4", "5"]}


@pytest.fixture
def shown(capfd):
    def show(directory, *options):
        capfd.readouterr()
        assert status(ArgumentParser(), [str(directory), *options]) == 0
        text = capfd.readouterr().out
        return json.loads(text) if options else text

    return show


def heartbeat_when(directory, condition):
    def look():
        return (run := read_heartbeat(directory)) and condition(run) and run

    return until(look, "the heartbeat", wait_s=60)


@contextmanager
def watched(directory, *overrides, **options):
    plan = drill(f"results_dir={directory}", "cluster=rehearsal", "concurrency=[1,2]", *overrides)
    with (
        ResultsDirectory(directory) as opened,
        Progress(ledger := Ledger(plan, opened), **options) as progress,
    ):
        yield ledger, progress


def resume(ledger, progress):
    for work in ledger.plan.works:
        ledger.resume(work, builds=())
    progress.resumed()


def measured(point):
    metrics = {"status": "ok", "output_throughput": 1.0, "median_ttft_ms": 1.0}
    return Result(point.columns() | metrics | dict.fromkeys(("started_at", "finished_at"), datetime.now(UTC)))


def test_a_run_is_followed_from_staging_to_its_failures(tmp_path, shown):
    with watched(tmp_path, "repeats=2", f"+server.env.HF_TOKEN={SECRET}") as (ledger, progress):

        def reaches(condition):
            until(
                lambda: progress.refresh() or ((run := read_heartbeat(tmp_path)) and condition(run)), "news"
            )
            return shown(tmp_path)

        progress.say(f"Downloading weights with {SECRET}")
        text = reaches(lambda run: run.message)
        assert ": staging on " in text and "Downloading weights with <hidden>" in text

        resume(ledger, progress)
        first, second = ledger.plan.works
        recorder = Recorder(first, ORIGIN, ledger, progress)
        text = reaches(lambda run: run.running)
        assert "on gpu7, GPUs 4,5: booting for" in text and "time left not known yet" in text

        recorder.describe({"ready_at": datetime.now(UTC)})
        recorder.save(measured(first.points[0]))
        text = reaches(lambda run: run.points.done)
        assert re.search(r"0/2 servers, 1/4 points, .* left\n", text)
        assert re.search(r"GPUs 4,5: measuring \S+ c=2 for", text)
        recorder.save(measured(first.points[1]))
        recorder.__exit__(None, None, None)

        for failure in (
            Failure(Status("node_lost"), "It went."),
            Failure(Status("boot_failed"), f"Bad \x1b[2J{SECRET}"),
        ):
            with Recorder(second, ORIGIN, ledger, progress) as recorder:
                recorder.fail(failure)
        recorder.fail_remaining()

    run, text = shown(tmp_path, "--json"), shown(tmp_path)
    assert (run["state"], run["points"], run["running"]) == ("finished", {"done": 4, "total": 4}, [])
    assert [(cause["status"], len(cause["rows"])) for cause in run["failures"]] == [
        ("node_lost", 0),
        ("boot_failed", 2),
    ]
    assert "node_lost, tried again" in text and "Bad  [2J<hidden>" in text
    assert f"Log: {tmp_path / recorder.boot['log']}" in text and (tmp_path / recorder.boot["log"]).exists()
    manual = (ROOT / "docs/reference/commands.md").read_text()
    assert all(f"`{key}`" in manual for key in (*run, *run["failures"][0]))


def test_progress_lines_and_beats_go_on_while_the_driver_is_silent(tmp_path, capfd):
    output = []

    def printed(pattern):
        output.append(capfd.readouterr().out)
        return len(re.findall(pattern, "".join(output))) >= 3

    with watched(tmp_path, line_every_s=0.05) as (ledger, progress):
        until(lambda: printed(r"Progress: .*time left not known yet \(staging\)\n"), "lines while staging")
        resume(ledger, progress)
        Recorder(ledger.plan.works[0], ORIGIN, ledger, progress)
        until(lambda: progress.refresh() or read_heartbeat(tmp_path).running, "the boot")
        first = read_heartbeat(tmp_path)
        until(lambda: printed(r"Progress: 0/\d servers, .*\(booting for \d+ s\)\n"), "lines while booting")
        heartbeat_when(tmp_path, lambda run: run.running[0].seconds > first.running[0].seconds)


def test_a_run_that_is_refused_while_staging_says_why(tmp_path, shown):
    with pytest.raises(UsageError), watched(tmp_path):
        raise UsageError("No node has 8 GPUs.")
    run = shown(tmp_path, "--json")
    assert (run["state"], run["message"]) == ("stopped", "No node has 8 GPUs.")


@pytest.mark.parametrize("state", ["killed", "stopped"])
def test_an_endpoint_run_shows_its_point_and_how_it_ended(stand_in, tmp_path, shown, state):
    url, tokenizer = stand_in
    words = ("+exp=endpoint", f"url={url}", f"tokenizer={tokenizer}", "isl=8", "osl=2000", "concurrency=1")
    argv = [sys.executable, "-m", "sweep", *words, f"results_dir={tmp_path}"]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, start_new_session=True) as driver:
        try:
            heartbeat_when(tmp_path, lambda run: run.running)
            assert "stand-in: measuring 8/2000 c=1 for" in shown(tmp_path)
        finally:
            driver.kill() if state == "killed" else os.killpg(driver.pid, signal.SIGTERM)
    assert heartbeat_when(tmp_path, lambda run: not run.is_live).state == state
    assert "the same command resumes" in shown(tmp_path)


@pytest.mark.parametrize("skew", [timedelta(hours=-2), timedelta(hours=2)])
def test_a_driver_whose_clock_differs_is_running_only_while_its_heartbeat_changes(tmp_path, skew):
    def beat():
        run = RunSnapshot(
            experiment="x", simulated=False, state="running", updated_at=datetime.now(UTC) + skew
        )
        write_heartbeat(tmp_path, run)

    beat()
    assert read_heartbeat(tmp_path, watch_s=0.2).state == "killed"
    threading.Timer(0.3, beat).start()
    assert read_heartbeat(tmp_path).state == "running"


def test_a_folder_without_a_heartbeat_is_read_from_its_tables_and_left_alone(tmp_path, shown):
    folder = shutil.copytree(ROOT / "results/example", tmp_path / "example")
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}
    run = shown(folder, "--json")
    assert (run["state"], run["points"], run["failures"]) == ("finished", {"done": 5, "total": 5}, [])
    assert before == {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}
    (folder / ".heartbeat.json").write_text('{"exper')
    assert shown(folder, "--json") == run


def test_a_folder_that_holds_no_sweep_is_refused(tmp_path):
    with pytest.raises(UsageError, match="no folder"):
        status(ArgumentParser(), [str(tmp_path / "nope")])
    with pytest.raises(UsageError, match="not a results directory"):
        status(ArgumentParser(), [str(tmp_path)])


def test_the_time_left_stops_counting_down_once_a_point_is_overdue():
    def said(seconds_left, later):
        run = RunSnapshot(
            experiment="x", simulated=False, state="running", seconds_left=seconds_left, overdue_in_s=20
        )
        return counts_and_times(run.after(later)).split(", ")[-1]

    assert said(50, later=5) == "about 45 s left"
    assert said(50, later=500) == "at least 30 s left"
    assert said(20, later=500) == "time left not known (overdue)"


def test_a_log_is_named_for_its_server():
    plan = make_plan(["+exp=minimax_m3_mtp", "hardware=b200"])
    names = {log_name(work, plan.names, "id-3fa9c1d2") for work in plan.works}
    assert len(names) == len(plan.works)
    assert "b200_vllm_tp4-ep4_1024x1024_baseline_repeat1_3fa9c1d2" in names


def test_any_arm_makes_a_safe_file_name():
    [work, *_] = (plan := drill()).works
    odd = replace(work, points=(replace(work.points[0], arms=("../a b/.log\n" + "é/x" * 200,)),))
    assert re.fullmatch(r"[\w+-]{20,200}", log_name(odd, plan.names, "id-3fa9c1d2"), re.ASCII)


@pytest.mark.parametrize(
    ("engine", "meeting"),
    [
        ("vllm", "--master-addr RANK0_ADDRESS --master-port RENDEZVOUS_PORT"),
        ("sglang", "--dist-init-addr RANK0_ADDRESS:RENDEZVOUS_PORT"),
    ],
)
def test_plan_shows_the_command_of_each_rank(cli, engine, meeting):
    words = (
        "plan",
        "--config-dir",
        CONF,
        "+exp=drill",
        "hardware=gb300",
        "grid.short.tp=8",
        "repeats=1",
        f"engine={engine}",
    )
    commands = [line for line in cli(*words)[1].splitlines() if line and not line.startswith("#")]
    assert [re.search(r"--nnodes 2 --node-rank (\d)", command)[1] for command in commands] == ["0", "1"]
    assert all(meeting in command and engine in command for command in commands)
    assert f"rank 1 adds --nnodes 2 --node-rank 1 {meeting}" in cli(*words, "--explain")[1]
    assert "--node-rank" not in cli(*words, "--json")[1]


def test_a_run_is_followed_while_it_fetches_its_evals_questions(tmp_path, monkeypatch):
    def slow_download(*_):
        heartbeat_when(tmp_path, lambda run: run.state == "staging")
        raise UsageError("The download failed.")

    monkeypatch.setattr("sweep.cluster.run.prepare_evals", slow_download)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(UsageError, match="The download failed"):
        run_plan(drill(f"results_dir={tmp_path}", "cluster=rehearsal", "eval=eos"))


def test_a_row_with_no_ttft_is_printed_without_it(tmp_path, capfd):
    with watched(tmp_path) as (ledger, progress):
        resume(ledger, progress)
        progress.saved(
            ledger.record("points", measured(ledger.plan.points[0]).row | {"median_ttft_ms": None})
        )
    assert ": 1.0 tok/s (simulated)" in capfd.readouterr().out
