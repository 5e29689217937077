import pytest

from sweep.report.limits import capacities
from tests.report.runs import LAYOUTS, line_with, point, report

LIMITS = {"median_tpot_ms": 25}


def probe(concurrency, tpot, **columns):
    return point(concurrency, search=True, median_tpot_ms=tpot, **columns)


@pytest.mark.parametrize(
    ("rows", "highest"),
    [
        ([probe(1, 5), probe(64, 40), probe(32, 25), probe(48, 26)], 32),
        ([probe(1, 30), probe(8, 20)], 8),
        ([probe(1, 5), probe(8, 5, status="server_died")], 1),
        ([probe(1, 5), probe(8, None)], 1),
        ([probe(1, 5), probe(8, 5, num_requests=4)], 1),
        ([probe(1, 5), probe(8, 24), probe(8, 26, repeat=1)], 1),
        ([probe(40, 24), probe(44, 26), probe(36, 24, repeat=1), probe(38, 26, repeat=1)], 36),
        ([probe(1, 5, checks_passed=False)], None),
    ],
)
def test_highest_concurrency_within_the_limits(rows, highest):
    [capacity] = capacities(rows, LIMITS)
    assert (capacity.best[0]["concurrency"] if capacity.best else None) == highest


def test_layouts_are_ranked_by_throughput_for_each_gpu_with_their_cost(tmp_path):
    points = [
        probe(64, 20, layout=LAYOUTS[1], output_throughput=6000),
        probe(32, 20, output_throughput=4000, total_token_throughput_per_gpu=2000),
        probe(48, 30, output_throughput=5000),
        probe(1, 30, layout=LAYOUTS[2]),
    ]
    text = report(tmp_path, points, limits=LIMITS, gpu_hour_price={"card-a": 3.6})
    assert "| 1 | TP4 | c=32 | 1,000 | 20.00 | 1.00 | 0.5000 | missed at c=48 |" in text
    assert "no heavier load was tried" in line_with(text, "| 2 | TP8 | c=64 | 750.0 |")
    assert "| TP4+EP4 | no load meets the limits |" in text


def test_it_says_when_no_load_meets_the_limits(tmp_path):
    assert "No load meets the limits on any server." in report(tmp_path, [probe(1, 30)], limits=LIMITS)
