"""Tuning with the real scheduler and stand-in servers."""

import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta

import pytest

from sweep.cli.main import main
from sweep.cluster.durations import describe_cost
from sweep.plan.plan import make_plan
from sweep.store.live import read_heartbeat
from sweep.store.results import Results
from tests.serve.booting import LocalCluster

RUN = ("+exp=quickstart", "simulate=true", "hardware=h100", "concurrency=2", "num_requests=2", "osl=8")
TUNE = (
    "+server.env.SWEEP_STAND_IN=token_ms=40",
    "+axes.env.SWEEP_STAND_IN=[token_ms=40,token_ms=8,die_at_boot=1]",
    "warmup_requests=0",
    "timeouts.stop_s=0.5",
    "tune.boots=6",
)


def run(*argv):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "sweep.cluster.run.connected", lambda _: nullcontext(LocalCluster(gpus=8, gpu_type="h100"))
        )
        patch.setattr("sweep.cli.run.Stop.__init__", lambda stop: setattr(stop, "by", None))
        return main(list(map(str, argv)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results") / "tuned"
    assert run(*RUN, *TUNE, f"results_dir={folder}") == 0  # a candidate that cannot boot is no failure
    return folder


def test_trials_run_side_by_side_and_the_winner_is_confirmed(folder):
    results = Results.open(folder)
    trials = [boot for boot in results.boots if not boot["repeat"]]
    assert max(boot["started_at"] for boot in trials) < min(boot["finished_at"] for boot in trials)
    assert sorted(row["status"] for row in results.points) == ["boot_failed", *["ok"] * 5]
    assert results.run.tuning["winner"]["settings"] == {"env.SWEEP_STAND_IN": "token_ms=8"}
    status = read_heartbeat(folder)
    assert (status.state, status.servers.done, status.points.total) == ("finished", 6, 6)


def test_a_rerun_boots_nothing_and_opens_with_the_winner_as_the_reports_do(folder, capsys):
    assert run(*RUN, *TUNE, f"results_dir={folder}") == 0
    assert len(Results.open(folder).boots) == 6
    closing = capsys.readouterr().out.partition("not measured\n")[2]
    assert closing.startswith("Winner: TP1 · SWEEP_STAND_IN=token_ms=8 at c=2, with")
    for text in (closing, (folder / "report.md").read_text(), (folder / "report.html").read_text()):
        places = [text.index(part) for part in ("Winner: ", "95% interval", "What mattered", "command:")]
        assert places == sorted(places) and places[-1] < text.index("boot_failed")


def test_best_yaml_is_the_winner(folder):
    [work] = make_plan(["+exp=best"], folder / "conf").works
    assert work.server.recipe_id == Results.open(folder).run.tuning["winner"]["recipe_id"]
    assert "(simulated)" in (folder / "best.yaml").read_text().splitlines()[0]


def test_plan_estimates_from_the_run_beside_it(folder, cli):
    beside = f"results_dir={folder.parent / 'next'}"
    assert f"GPU-hours (simulated), going by {folder}." in cli("plan", *RUN, beside)[1]
    assert "GPU-hours" not in cli("plan", *RUN, beside, "simulate=false")[1]
    assert "It assumes 4 boots" in cli("plan", *RUN, *TUNE, f"results_dir={folder}", "tune.boots=10")[1]


def test_the_estimate_scales_with_the_requests_and_the_servers(folder, monkeypatch):
    def lasting(rows, column, **time):
        return [
            row | {column: row["started_at"] + timedelta(**time)} for row in rows if row["status"] == "ok"
        ]

    real = Results.open(folder)
    slow = replace(real, boots=lasting(real.boots, "ready_at", hours=1))
    slow = replace(slow, points=lasting(real.points, "finished_at", hours=2))
    monkeypatch.setattr(Results, "open", lambda directory: slow)
    exact = ("warmup_requests=0", "+axes.args.a=[1,2]")
    plan = make_plan([*RUN, *exact, "num_requests=20"])
    hours = float(next(describe_cost(plan, [folder])).split()[1])
    assert hours == pytest.approx(2 * (1 + 10 * 2), rel=0.15)


def test_only_a_run_that_tunes_imports_the_optimiser():
    code = "import sys, sweep.cli.run, sweep.cli.plan_text; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_the_fastest_candidate_cannot_win_if_it_drifted(tmp_path, capsys):
    axis = "+axes.env.SWEEP_STAND_IN=[token_ms=40,token_ms=20,wrong_answers]"
    drift = ("eval=drift", "eval.drift.questions=4", "eval.drift.concurrency=2")
    assert run(*RUN, *TUNE, axis, *drift, f"results_dir={tmp_path}") == 0
    closing, results = capsys.readouterr().out, Results.open(tmp_path)
    assert "Winner: TP1 · SWEEP_STAND_IN=token_ms=20" in closing and "not confirmed" not in closing
    assert "It did not drift from the starting recipe. 1 candidate drifted" in closing
    marked = {row["env"]["SWEEP_STAND_IN"] for row in results.points if row["checks_passed"] is False}
    assert marked == {"wrong_answers"}
