"""What the terminal and the reports say about each way that a tuning run can end."""

from pathlib import Path

import pytest

from sweep.report.tuning import tuning_lines
from sweep.store.results import Results, RunInfo

POINT = {"row_id": "best", "output_throughput": 400, "gpus": 2, "concurrency": 8, "request_rate": None}


def opening(before, after, winner="leader", finished=True):
    finalists = {
        "start": {"recipe_id": "s", "settings": {"args.a": "1"}, "row_id": "best", "scores": before},
        "leader": {"recipe_id": "l", "settings": {"args.a": "2"}, "row_id": "best", "scores": after},
    }
    outcome = dict.fromkeys(("budget", "boots", "candidates", "tried", "failed", "ended_early"), 9)
    outcome |= finalists | {"winner": finalists.get(winner), "finished": finished}
    outcome["effects"] = {"args.b": 0.01, "args.a": 0.2, "args.c": None}
    return "\n".join(tuning_lines(Results(Path(), RunInfo("x", [], [], tuning=outcome), [POINT], [], [])))


def test_a_confirmed_winner_is_given_the_speed_of_its_fresh_boots_not_of_its_trial():
    text = opening([100, 100.1], [120, 120.1])
    assert text.startswith("Winner: a=2, with 120.0 output tok/s per GPU at c=8.")
    assert "(a=1): +20.0% (95% interval +19.6% to +20.3%, from 2 fresh boots against 2).\n" in text
    assert "the best: a +20.0%. No clear effect: b. Too few trials to tell the effect of: c." in text


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (([100, 110], [105, 115]), "The interval includes zero"),
        (([100], [120]), "too few for an interval"),
        (([100], []), "200.0 output tok/s per GPU at c=8.\n⚠ It was not measured again"),
        (([100], [], "leader", False), "Best so far: a=2"),
        (([], [120, 121]), "no gain to report"),
        (([100, 101], [90, 91], "start"), "The search chose a=2, but measured again it was no faster"),
        (([], [], None), "There is no winner"),
    ],
)
def test_a_doubt_is_said(case, expected):
    assert expected in opening(*case)
