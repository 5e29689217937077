from pathlib import Path

import pytest

from sweep.analysis.kv_cache import queued_in, requests_held
from sweep.analysis.names import Names
from sweep.engines import get_engine
from sweep.report.charts.curves import Curves
from sweep.report.write import write_reports
from sweep.serve.telemetry import read_capacities
from tests.load.test_samples import samples
from tests.report.runs import point, save

METRICS = Path(__file__).parents[1] / "data/metrics"


def served(concurrency, capacity=32_000, **columns):
    """Each request has 2,000 tokens."""
    counts = {"completed": 10, "total_input_tokens": 15_000, "total_output_tokens": 5_000}
    return point(concurrency, kv_capacity_tokens=capacity, **counts, **columns)


@pytest.mark.parametrize(
    ("engine", "rank", "tokens"), [("vllm", 'engine="0"', 46_592), ("sglang", 'tp_rank="0"', 8192)]
)
def test_each_data_parallel_rank_reports_its_capacity_once(engine, rank, tokens):
    page = (METRICS / f"{engine}.txt").read_text()
    assert read_capacities(page + page.replace('tp_rank="0"', 'tp_rank="1"'), get_engine(engine)) == [tokens]
    second = page.replace(rank, 'engine="1"' if engine == "vllm" else f'dp_rank="1",{rank}')
    assert read_capacities(page + second, get_engine(engine)) == [tokens, tokens]


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        (samples(*[(60, 9, 0.95, 0)] * 4), True),
        (samples(*[(2, 9, 0.7, 0)] * 4), True),  # a third such request would not fit
        # SGLang 1.0.1, with 16 users of 80 tokens and a cache of 400.
        (samples((0, 12, 0.64, 0), (4, 12, 0.74, 0), (4, 8, 0.66, 0), (4, 4, 0.78, 0), (4, 0, 0.7, 0)), True),
        (samples(*[(4, 12, 0.1, 0)] * 4), False),  # they wait for the batch
        (samples((60, 30, 0.95, 0), *[(60, 0, 0.95, 0)] * 5), False),
        (samples(*[(1, 0, 0.1, 0)] * 9) + samples(*[(60, 9, 0.95, 0)] * 4, worker="decode1"), True),
        ([], None),
    ],
)
def test_a_point_queued_for_the_cache_only_if_it_was_full(seen, expected):
    assert queued_in(seen) is expected


def test_shared_prefixes_and_more_workers_make_room_for_more_requests():
    assert requests_held([served(8)]) == 16
    assert requests_held([served(8, prefix_cache_hit_tokens=10_000)]) == 32
    assert (
        requests_held([served(8, workers=[{"role": role} for role in ("prefill", "decode", "decode")])]) == 32
    )
    assert requests_held([served(8, capacity=None)]) is None


def test_the_report_marks_the_capacity_on_the_curve_and_names_the_loads_that_queued(tmp_path):
    rows = [served(4), served(64, queued_for_kv=True), served(128, preemptions=3)]
    results = save(tmp_path, rows)
    curves = Curves(results, Names(results.points))
    for chart in (*curves.throughput(), *curves.against_load("median_tpot_ms")):
        [mark] = [trace for trace in chart.traces if trace["name"] == "KV cache is full"]
        [line] = [trace for trace in chart.traces if "customdata" in trace]
        assert mark["y"] == [pytest.approx((line["y"][0] + line["y"][1]) / 2, rel=0.01)]
    assert mark["x"] == [16]
    write_reports(results)
    text = (tmp_path / "report.md").read_text()
    assert "At 2 points, requests queued for the KV cache" in text
    assert "| 32,000 | 16 | ⚠ c=64, c=128 |" in text
