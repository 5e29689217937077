import json
import math

import numpy as np
import pytest

from sweep.analysis.steps import find_steps
from tests.report.histories import night, noisy_points, save_nights, share_of_drifts_found, share_right
from tests.report.runs import point, save

DRIFT = np.linspace(0, -0.15, 20).tolist()


def trend(cli, *argv):
    status, out, _ = cli("trend", *argv, "--json", "--fail-on-regression")
    return status, json.loads(out)


def test_steps_are_named_and_false_alarms_are_rare():
    assert share_right(100, loss=0.05) >= 0.95
    assert share_right(60, loss=0.1, at=29) >= 0.95
    assert share_right(100) > 0.95


def test_a_drift_is_found_whole():
    found, whole = share_of_drifts_found(40, loss=0.1)
    assert found == 1 and whole >= 0.95


@pytest.mark.parametrize(
    ("logs", "expected"),
    [
        ([0] * 20 + DRIFT, [("drift", -0.15, True)]),
        (DRIFT + [0] * 8, [("drift", -0.15, False), ("step", 0.15, True)]),
        (DRIFT + [-0.45] * 3, [("drift", -0.15, True), ("step", -0.3, True)]),
        ([0] * 8 + [-0.05] * 8 + [-0.1] * 8, [("step", -0.05, True)] * 2),
    ],
    ids=["late", "mended", "and then a step", "two steps"],
)
def test_drifts_and_steps_are_told_apart(logs, expected):
    [steps] = find_steps([logs + np.random.default_rng(0).normal(0, 0.003, len(logs))], margin=0.01)
    found = [("drift" if step.drift_end else "step", step.after - step.before, step.stands) for step in steps]
    assert found == [(kind, pytest.approx(size, abs=0.01), stands) for kind, size, stands in expected]


def test_the_first_paragraph_gives_the_run_the_size_and_what_differed(cli, tmp_path):
    def points(n):
        if n == 3:
            return [point(c, status="boot_failed", output_throughput=None) for c in (1, 4)]
        new = {"image": "acme/vllm:2", "node": "other", "argv": [*point()["argv"], "--enforce-eager"]}
        grid = (1, 2, 4, 8, 16) if n < 5 else (2, 4, 8, 32)
        return noisy_points(n, 0.1, grid, **new) if n >= 7 else noisy_points(n, 0, grid)

    save_nights(tmp_path, 12, points)
    (tmp_path / "never-started").mkdir()
    status, out, _ = cli("trend", *tmp_path.iterdir())
    answer = out.splitlines()[2]
    assert status == 0 and "came in night-92 (2026-01-08" in answer and "at TP4 · c=4" in answer
    for part in ("acme/vllm:1 → acme/vllm:2", "gpu-a-0 → other", "--enforce-eager (not set → set)"):
        assert part in answer
    assert "never-started was left out" in out
    status, found = trend(cli, tmp_path)
    [change] = found["changes"]
    assert (status, found["first_change"], change["previous_run"]) == (1, "night-92", "night-93")
    assert change["change"] == pytest.approx(-0.1, abs=0.02)


@pytest.mark.parametrize(
    ("losses", "outcomes", "stands"),
    [
        ({}, [], []),
        ({8: 0.3}, [(8, False)], []),
        (dict.fromkeys(range(6, 12), 0.1), [(6, True), (12, True)], [12]),
        (
            dict.fromkeys(range(6, 12), 0.2) | dict.fromkeys(range(12, 18), 0.1),
            [(6, True), (12, True)],
            [6, 12],
        ),
    ],
    ids=["quiet", "one bad night", "fixed", "half fixed"],
)
def test_a_change_stands_until_it_is_undone(losses, outcomes, stands):
    logs = [math.log(noisy_points(n, losses.get(n, 0))[2]["output_throughput"]) for n in range(18)]
    [steps] = find_steps([logs], margin=0.01)
    assert [(step.index, step.lasted) for step in steps] == outcomes
    assert [step.index for step in steps if step.stands] == stands


@pytest.mark.parametrize(
    ("tonight", "status", "changes"),
    [
        (noisy_points(9), 0, 0),
        (noisy_points(9, 0.2), 1, 1),
        (noisy_points(9, -0.2), 0, 1),
        (noisy_points(9, 0.2, load='{"output_tokens": [8, 8]}'), 1, 0),
        (noisy_points(9, 0.2, request_rate=2.0), 1, 0),
        (noisy_points(9, 0.2, client_saturated=True), 1, 0),
        ([point(4, status="server_died")], 1, 0),
        ([], 1, 0),
    ],
    ids=["same", "worse", "better", "other work", "open loop", "slow client", "failed", "empty"],
)
def test_the_exit_status_of_a_short_history(cli, tmp_path, tonight, status, changes):
    save_nights(tmp_path, 2, noisy_points)
    save(tmp_path / "tonight", night(2, tonight))
    exited, found = trend(cli, tmp_path / "*")
    assert (exited, len(found["changes"])) == (status, changes)


def test_a_history_that_cannot_be_judged_is_refused(cli, tmp_path):
    save_nights(tmp_path, 2, noisy_points)
    assert "no such path" in cli("trend", tmp_path, tmp_path / "typo")[2]
    assert "has a value of energy_j" in cli("trend", tmp_path, "--metrics", "energy_j")[2]
    save(tmp_path / "rehearsal", [point(simulated=True)])
    assert "is simulated" in cli("trend", tmp_path)[2]
