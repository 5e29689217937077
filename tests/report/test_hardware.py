"""The report's account of the hardware's limit, the bottleneck side and the boots."""

import pytest

from sweep.analysis.hardware import bottleneck_of
from sweep.analysis.names import Names
from sweep.report.charts.curves import Curves
from tests.report.runs import line_with, open_loop, point, report, save, schedule

SPLIT = {"prefill_gpus": 2, "decode_gpus": 2}


def near(bandwidth, arithmetic):
    return {"bandwidth_share": bandwidth, "arithmetic_share": arithmetic, "share_source": "shape"}


def limits_drawn(folder, points):
    results = save(folder, points)
    [chart] = Curves(results, Names(results.points)).throughput()
    return [trace for trace in chart.traces if trace["name"].startswith("Hardware limit")]


def test_each_point_says_how_near_the_limit_it_is(tmp_path):
    text = report(tmp_path, [point(1, **near(0.72, 0.01)), point(64, **near(0.3, 1.2)), point(8)])
    section = text.partition("## The hardware's limit")[2].partition("\n## ")[0]
    assert "| 72.0% | 1.0% | bandwidth |" in line_with(section, "c=1 ")
    assert "| 30.0% | 120.0% | arithmetic | ⚠ over 100%" in line_with(section, "c=64")
    assert "c=8" not in section and "hardware's limit" not in report(tmp_path, [point(8)])


def test_the_frontier_has_its_limit_beside_it_if_a_faster_server_would_be_sent_more(tmp_path):
    row = point(8, **near(0.5, 0.1))
    [limit] = limits_drawn(tmp_path, [row])
    expected = [2 * row["output_throughput_per_user"], 2 * row["output_throughput_per_gpu"]]
    assert limit["x"] + limit["y"] == pytest.approx(expected, rel=1e-3) and limit["visible"] is True
    assert limits_drawn(tmp_path, [point(8, **near(0.1, 0.1))])[0]["visible"] == "legendonly"
    for other in (open_loop(2, 2), {"replicas": 16}, {"arithmetic_share": None}):
        assert limits_drawn(tmp_path, [row | other]) == []


def samples(worker, waiting, kv_use=0.3, running=40):
    return [{"worker": worker, "running": running, "waiting": waiting, "kv_use": kv_use}] * 5


@pytest.mark.parametrize(
    ("prefill", "decode", "side", "evidence"),
    [
        (samples("prefill1", 12), samples("decode1", 2), "prefill", "12.0 requests waited"),
        (samples("prefill1", 1), samples("decode1", 9) + samples("decode2", 9), "decode", "18.0 requests"),
        (samples("prefill1", 12), samples("decode1", 0, kv_use=0.97), "decode", "KV cache was full"),
        (samples("prefill1", 0), samples("decode1", 2), "prefill", "prefill ran at 60% of its GPUs' limit"),
    ],
)
def test_the_bottleneck_is_the_side_with_the_queue_or_else_nearer_its_limit(prefill, decode, side, evidence):
    found = bottleneck_of(point(prefill_limit_share=0.6, decode_limit_share=0.2, **SPLIT), prefill + decode)
    assert found.side == side and evidence in found.evidence


def test_the_report_names_a_bottleneck_only_with_evidence(tmp_path):
    known = point(8, prefill_limit_share=0.1, decode_limit_share=0.7, **SPLIT)
    section = report(tmp_path, [known, point(16, **SPLIT)]).partition("## The hardware's limit")[2]
    assert "| 10.0% | 70.0% | decode |" in section and "c=16" not in section.partition("\n## ")[0]


def test_a_boots_time_is_divided(tmp_path):
    points = [point()]
    boots = [boot | {"weights_s": 150, "graphs_s": 30} for boot in schedule(points)]
    text = report(tmp_path, points, boots=boots)
    assert "1 boot took 300 s: loading weights 50%, capturing graphs 10%." in text
    assert "| TP4 | 300 | 150 | 30 | 120 |" in text
