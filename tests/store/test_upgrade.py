"""Rows of version 0.1 are judged by today's rules as they are opened."""

import pytest

from sweep.analysis.limits import Meets, check_limits
from tests.report.runs import gsm8k, point, save

CACHED = ["The prefix cache already held prompts of this point (100% of their tokens were hits), so TTFT"]
OPEN_LOOP = {"request_rate": 200.0, "request_throughput": 66.0, "num_requests": 400, "p99_ttft_ms": 4000}


@pytest.mark.parametrize(
    ("stored", "valid"),
    [
        ({}, True),
        ({"status": "stalled"}, False),
        ({"client_saturated": True}, False),
        ({"client_saturated": True, "simulated": True}, True),
        ({"measure": "steady", "settled": False}, False),
        ({"measure": "steady", "settled": False, **OPEN_LOOP}, True),
        ({"measure": "steady", "settled": True, "warnings": ["The users fell into step: up to 232"]}, False),
        ({"warnings": CACHED}, False),
        ({"warnings": CACHED, "cache_reset": "ok"}, True),
    ],
)
def test_validity(stored, valid, tmp_path):
    [row] = save(tmp_path, [point(**stored)]).points
    assert (row["valid"], row["invalid_reason"] is None) == (valid, valid)


@pytest.mark.parametrize(
    ("stored", "answer"),
    [
        ({"completed": 4, "p99_ttft_ms": 100}, Meets.UNDECIDED),
        ({"completed": 640, "p99_ttft_ms": 100}, Meets.YES),
        ({"completed": 640, "p99_ttft_ms": 5315}, Meets.UNDECIDED),
        ({"completed": 640, "p99_ttft_ms": 5315, "steady_p99_ttft_ms": 395}, Meets.YES),
        ({"completed": 640, "p99_ttft_ms": 5315, "steady_p99_ttft_ms": 900}, Meets.NO),
        ({"completed": 400, **OPEN_LOOP}, Meets.NO),
    ],
)
def test_limits(stored, answer, tmp_path):
    [row] = save(tmp_path, [point(64, **stored)]).points
    assert check_limits(row, {"p99_ttft_ms": 400}).answer is answer


@pytest.mark.parametrize(
    ("kind", "floor", "has_one"),
    [
        ("gsm8k", None, False),
        ("gsm8k", 0.8, True),
        ("canary", None, True),
        ("eos", None, True),
        ("image", 0, False),
    ],
)
def test_whether_an_eval_had_a_pass_mark(kind, floor, has_one, tmp_path):
    [row] = save(tmp_path, [point()], [gsm8k(kind=kind, floor=floor, has_pass_mark=None)]).evals
    assert row["has_pass_mark"] is has_one
