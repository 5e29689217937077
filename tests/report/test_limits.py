import pytest

from sweep.analysis.limits import capacities
from sweep.store.upgrade import upgraded_point
from tests.report.runs import LAYOUTS, line_with, point, report

LIMITS = {"median_tpot_ms": 25}


def step(concurrency, tpot, **columns):
    return point(concurrency, search=True, median_tpot_ms=tpot, **columns)


@pytest.mark.parametrize(
    ("rows", "highest"),
    [
        ([step(1, 5), step(64, 40), step(32, 25), step(48, 26)], 32),
        ([step(1, 30), step(8, 20)], 8),
        ([step(1, 5), step(8, 5, status="server_died")], 1),
        ([step(1, 5), step(8, None)], 1),
        ([step(1, 5), step(8, 5, num_requests=4)], 1),
        ([step(1, 5), step(8, 24), step(8, 26, repeat=1)], 1),
        ([step(40, 24), step(44, 26), step(36, 24, repeat=1), step(38, 26, repeat=1)], 36),
        ([step(1, 5, checks_passed=False)], None),
    ],
)
def test_capacity_is_the_highest_load_that_every_repeat_carried(rows, highest):
    [capacity] = capacities(list(map(upgraded_point, rows)), LIMITS)
    assert (capacity.highest[0]["concurrency"] if capacity.highest else None) == highest


def test_layouts_are_ranked_by_throughput_for_each_gpu_with_their_cost(tmp_path):
    points = [
        step(64, 20, layout=LAYOUTS[1], output_throughput=6000),
        step(32, 20, output_throughput=4000, total_token_throughput_per_gpu=2000),
        step(48, 30, output_throughput=5000),
        step(1, 30, layout=LAYOUTS[2]),
    ]
    text = report(tmp_path, points, limits=LIMITS, gpu_hour_price={"gpu-a": 3.6})
    first = line_with(text, "| 1 | TP4 | c=32 | 1,000 | 20.00 | 1.00 | 0.5000 |")
    assert first.endswith("| missed at c=48, where median_tpot_ms is 30, over 25 |")
    assert "no heavier load was tried" in line_with(text, "| 2 | TP8 | c=64 | 750.0 |")
    assert "| TP4+EP4 | none |" in text


@pytest.mark.parametrize(
    ("metric", "failed", "highest"),
    [("p99_ttft_ms", 40, 1), ("p99_ttft_ms", 9, 8), ("p95_ttft_ms", 40, 8), ("p99.9_ttft_ms", 1, 1)],
)
def test_failed_requests_count_as_the_slowest(metric, failed, highest):
    rows = [point(1, **{metric: 5}), point(8, failed=failed, completed=1000 - failed, **{metric: 5})]
    assert capacities(list(map(upgraded_point, rows)), {metric: 10})[0].highest[0]["concurrency"] == highest


@pytest.mark.parametrize(
    ("columns", "note"),
    [
        ({"client_saturated": True}, "the row is not valid"),
        ({"status": "client_died"}, "the client failed (client_died)"),
    ],
)
def test_a_load_that_the_client_could_not_send_leaves_the_capacity_open(tmp_path, columns, note):
    text = report(tmp_path, [step(8, 5), step(16, 40, **columns)], limits=LIMITS)
    assert note in line_with(text, "| at least c=8 |") and "missed at" not in text


def test_it_says_when_no_load_meets_the_limits(tmp_path):
    assert "No load that was tried meets the limits on any server." in report(
        tmp_path, [step(1, 30)], limits=LIMITS
    )
