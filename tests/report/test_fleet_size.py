"""The fleet that `demand.request_rate` asks for, and a search of rates at the gate."""

import json
from datetime import UTC, datetime

import pytest

from sweep.analysis.gate import Kind
from sweep.analysis.limits import failures_among
from sweep.report.compare import gate_arms
from tests.report.histories import save_nights
from tests.report.runs import LAYOUTS, line_with, open_loop, point, report, save

LIMITS = {"median_tpot_ms": 20}
TP4, TP8 = LAYOUTS[:2]


def at_rate(rate, tpot=10, served=None, **columns):
    """Each request has 500 tokens out."""
    served = served or rate
    row = point(8, median_tpot_ms=tpot, output_throughput=500 * served, **open_loop(rate, served), **columns)
    return row | {"concurrency": None} | {key: f"{row[key]}-{rate}" for key in ("row_id", "cell_id")}


def curve(highest, **columns):
    return [at_rate(highest / 2, **columns), at_rate(highest, **columns), at_rate(highest * 2, 30, **columns)]


def answer(folder, points, demand, **run):
    text = report(folder, points, demand_request_rate=demand, **{"limits": LIMITS} | run)
    return [line for line in text.splitlines() if "To serve" in line], text


@pytest.mark.parametrize(
    ("demand", "expected"),
    [
        (
            100,
            [
                "4 x TP8, which is 32 gpu-a GPUs",
                "83% of that",
                "costs 64.00 an hour, or 0.3556 for a million",
            ],
        ),
        (5, ["1 x TP4, which is 4 gpu-a GPUs", "50% of that", "costs 8.00 an hour, or 0.8889 for a million"]),
    ],
)
def test_the_report_opens_with_the_cheapest_fleet(tmp_path, demand, expected):
    points = curve(10, layout=TP4) + curve(30, layout=TP8)
    [line], text = answer(tmp_path, points, demand, gpu_hour_price={"gpu-a": 2})
    assert all(part in line for part in expected), line
    assert text.index(line) < text.index("nothing spare") < text.index("Best within the limits")
    assert "fewer may do" not in text and "waited for a reply" not in text


def test_gpu_types_compete_only_by_their_prices(tmp_path):
    points = curve(10) + curve(20, hardware="gpu-b")
    lines, _ = answer(tmp_path, points, 100, gpu_hour_price={"gpu-a": 1})
    assert len(lines) == 2 and "add gpu_hour_price.gpu-b=PRICE" in lines[0] and "40 gpu-a GPUs" in lines[1]
    [line], _ = answer(tmp_path, points, 100, gpu_hour_price={"gpu-a": 1, "gpu-b": 3})
    assert "40 gpu-a GPUs" in line


@pytest.mark.parametrize("flaw", [{"served": 15}, {"valid": False}, {"tpot": 21}])
def test_a_load_that_was_not_carried_sizes_nothing(tmp_path, flaw):
    [line], _ = answer(tmp_path, [at_rate(10), at_rate(20, **flaw)], 100)
    assert "run 10 x" in line and ("fewer may do" in line) == ("valid" in flaw)


def test_a_server_is_credited_with_no_more_than_it_was_offered(tmp_path):
    [line], _ = answer(tmp_path, [at_rate(10, served=11.2)], 100)
    assert "run 10 x" in line


def test_a_server_that_failed_an_eval_sizes_nothing(tmp_path):
    [line], _ = answer(tmp_path, curve(10, checks_passed=False), 100)
    assert "no fleet can be sized" in line


def test_closed_loops_and_a_lack_of_limits_are_named_as_assumptions(tmp_path):
    [line], text = answer(tmp_path, [point(request_throughput=4)], 10, limits={})
    assert "run 3 x" in line and "within the limits" not in line
    assert "accepts any latency" in line_with(text, "waited for a reply")


@pytest.mark.parametrize(("highest", "kinds"), [(0.49, []), (0.4, [Kind.LOWER_CAPACITY])])
def test_the_gate_compares_the_answers_of_two_rate_searches(tmp_path, highest, kinds):
    points = curve(0.5, search=True) + curve(highest, search=True, arm="other")
    findings = gate_arms(save(tmp_path, points, limits=LIMITS)).findings
    assert [finding.kind for finding in findings] == kinds
    assert all("request_rate within the limits fell from 0.5 to 0.4" in one.reason for one in findings)


def test_a_fall_in_capacity_is_bisected_at_the_rate_that_used_to_pass(cli, tmp_path):
    """At a light rate, both ends serve all that they are offered."""

    def points(night):
        return curve(7 if night else 10, search=True, engine_commit=str(night) * 40)

    command = ["python", "-m", "sweep", "+exp=demo", "search=true", "request_rate=1..50"]
    save_nights(tmp_path, 2, points, command=command, limits=LIMITS)
    words = json.loads(cli("trend", tmp_path, "--json")[1])["bisect_command"]
    expected = ["search=false", "request_rate=10.0", "verdict.metrics=[output_throughput,median_tpot_ms]"]
    assert words[5:-4] == expected


def test_a_search_of_users_excuses_no_invalid_step_of_a_search_of_rates(tmp_path):
    searched = {"search": True, "started_at": datetime(2026, 1, 1, tzinfo=UTC)}
    points = [at_rate(10, valid=False, **searched), point(8, median_tpot_ms=10, **searched)]
    failures = failures_among(save(tmp_path, points).points, LIMITS)
    assert [row["request_rate"] for row in failures] == [10]
