import json

from sweep.analysis.names import Names
from sweep.report.charts.curves import Curves
from sweep.report.export import export
from sweep.report.overlay import read_published
from tests.report.runs import LAYOUTS, point, save

REPLAY = {
    "sessions_played": 9,
    "argv": ["vllm", "serve", "--kv-offloading-size", "100"],
    "completed": 90,
    "failed": 7,
    "over_context": 3,
    "p90_tpot_ms": 20,
    "p75_ttft_ms": 1500,
    "p90_e2e_throughput_per_user": 30,
    "total_token_throughput": 8000,
    "total_token_throughput_per_gpu": 1000,
    "ideal_cache_hit_rate": 0.93,
    "cpu_cache_hit_rate": 0.2,
}


def test_sessions_are_exported_as_an_agentic_result_and_can_be_overlaid(tmp_path):
    results = save(tmp_path / "run", [point(layout=LAYOUTS[1], **REPLAY)])
    assert "1 of sessions that are not a timed run" in export(results, "inferencex", tmp_path / "out.json")

    [result] = json.loads((tmp_path / "out.json").read_text())
    assert (result["scenario_type"], result["kv_offload_backend"]) == ("agentic-coding", {"name": "native"})
    assert (result["num_requests_total"], result["num_requests_successful"]) == (100, 90)
    latency = result["request_metrics"]["latency"]
    assert (latency["ttft"]["p75"], latency["intvty"]["p90"], latency["e2e_norm_intvty"]["p90"]) == (
        1.5,
        50,
        30,
    )
    assert result["request_metrics"]["cache"] == {"theoretical_cache_hit_rate": 0.93}
    assert result["server_metrics"]["cache"]["cpu_cache_hit_rate"] == 0.2
    assert "isl" not in result

    [theirs] = read_published(tmp_path / "out.json")
    [chart] = Curves(results, Names(results.points)).throughput([theirs])
    assert (chart.traces[-1]["x"], chart.traces[-1]["y"]) == ([30], [1000])
    assert not theirs.goes_with(point())
