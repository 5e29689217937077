import codecs
import json

import pytest

from sweep.analysis.names import Names
from sweep.inferencex.export import inferencex_result
from sweep.report.charts.curves import Curves
from sweep.report.overlay import read_published
from tests.report.histories import night, noisy_points, save_nights
from tests.report.runs import LAYOUTS, grid, line_with, point, repeats, report, save


def test_one_report_says_what_changed_and_what_is_best_now(cli, tmp_path):
    save_nights(tmp_path / "runs", 3, lambda n: noisy_points(n, 0.2 * (n == 2)))
    failed = point(64, hardware="gpu-b", status="server_died", error="Out of memory")
    save(tmp_path / "runs/other", night(-1, [point(16, hardware="gpu-b", output_throughput=9000), failed]))
    status, out, _ = cli("report", tmp_path / "runs/*", "--out", tmp_path / "out")
    text = (tmp_path / "out/report.md").read_text()
    assert status == 0 and str(tmp_path / "out/report.html") in out
    assert "The first change came in night-97" in text.splitlines()[2]
    assert "gpu-b · TP4 at c=16 (other), with 2,250" in line_with(text, "Best for")
    assert f"{tmp_path}/runs/other/logs/" in line_with(text, "Out of memory")
    assert not list(tmp_path.glob("runs/*/report.*"))


def test_a_run_opens_with_its_best_layout_or_its_verdict(tmp_path):
    def opening(text):
        return text.splitlines()[2], [line for line in text.splitlines() if line.startswith("## ")][:2]

    dead = point(512, status="server_died")
    single = [*grid(gpu_types=["gpu-a"]), *grid(gpu_types=["gpu-a"], arm="other"), dead]
    answer, headings = opening(report(tmp_path, single, limits={"median_tpot_ms": 12}))
    assert answer.startswith("- Best within the limits for random 1024/1024: TP8+EP8 · baseline at c=64")
    assert headings == ["## Within the limits", "## Failures and warnings"]
    repeated = [*repeats([100, 100.1]), *repeats([200, 200.1], arm="other"), dead]
    answer, headings = opening(report(tmp_path, repeated, limits={"median_tpot_ms": 12}))
    assert "1 better" in answer and headings == ["## Verdicts", "## Failures and warnings"]


def test_a_failure_names_the_logs_of_all_its_workers(tmp_path):
    (tmp_path / "logs").mkdir()
    for name in ("boot.rank1.log", "boot2.rank1.log"):
        (tmp_path / "logs" / name).touch()
    text = report(tmp_path, [point(status="rank_died", error="It exited", log="logs/boot.log")])
    assert "`logs/boot.log logs/boot.rank1.log`" in line_with(text, "It exited")


def test_open_loops_with_different_caps_are_different_lines(tmp_path):
    points = [
        point(cap, request_rate=rate, row_id=f"{cap} {rate}", cell_id=f"{cap} {rate}")
        for cap in (8, 64)
        for rate in (1.0, 2.0)
    ]
    results = save(tmp_path, points)
    [chart] = Curves(results, Names(results.points)).against_load("median_ttft_ms")
    lines = {trace["name"]: trace["x"] for trace in chart.traces}
    assert lines == {"TP4 · at most 8 at once": [1, 2], "TP4 · at most 64 at once": [1, 2]}


@pytest.fixture
def theirs(tmp_path):
    plain = inferencex_result(point(4, hardware="b200-dgxc", layout=LAYOUTS[1], output_throughput=80000))
    split = {"num_prefill_gpu": 6, "num_decode_gpu": 2, "output_tput_per_gpu": 400, "disagg": True}
    results = [plain, plain | split, plain | {"isl": 8192}, plain | {"model": "acme/Other"}]
    (path := tmp_path / "agg.json").write_bytes(codecs.BOM_UTF8 + json.dumps(results).encode())
    return path


def test_inferencex_results_are_marked_as_theirs_and_stay_off_the_frontier(cli, tmp_path, theirs):
    results = save(tmp_path / "run", [point()])
    assert cli("report", results.directory, theirs)[0] == 0
    text = (results.directory / "report.md").read_text()
    assert "2 results that InferenceX measured" in text and "model and lengths: 2." in text
    assert "InferenceX" not in line_with(text, "Best for")
    [chart] = Curves(results, Names(results.points)).throughput(read_published(theirs))
    best, ours, *overlays = chart.traces
    assert best["y"] == pytest.approx(ours["y"], rel=1e-5)
    assert {trace["name"]: trace["y"] for trace in overlays} == {
        "InferenceX: b200-dgxc · vllm · fp8 · TP8": [10000],
        "InferenceX: b200-dgxc · vllm · fp8 · 6 prefill and 2 decode GPUs": [100],
    }


@pytest.mark.parametrize(("text", "message"), [("[{}]", "missing required field `hw`"), ("{", "truncated")])
def test_a_file_that_is_not_inferencexs_is_refused(cli, tmp_path, text, message):
    save(tmp_path, [point()])
    (tmp_path / "x.json").write_text(text)
    status, _, error = cli("report", tmp_path, tmp_path / "x.json")
    assert status == 2 and "x.json" in error and message in error
