"""Axis values name their series, and points that were measured in different ways stay apart."""

import csv
import json

import pytest

from sweep.analysis.names import Names
from sweep.analysis.statistics import Verdict
from sweep.cli.run import closing_lines
from sweep.core.errors import UsageError
from sweep.report.charts.curves import Curves
from sweep.report.compare import compare
from sweep.report.export import export
from sweep.report.markdown import render_markdown
from sweep.report.sections.ranking import ranking_section
from sweep.report.write import describe_run, judge_arms
from tests.report.runs import point, repeats, save


def markdown(results):
    return render_markdown(describe_run(results, judge_arms(results), Names(results.points)))


def variant(name, **columns):
    return point(series_id=name, cell_id=name, row_id=name, point_id=name, **columns)


AXES = [variant(n, axes={"args.max-num-seqs": n, "env.X": "1"}) for n in ("64", "128")]
BOTH = [point(), variant("steady", measure="steady")]


def test_an_axis_that_varies_names_its_series(tmp_path):
    text = markdown(save(tmp_path, AXES, limits={"p99_ttft_ms": 1e6}))
    assert (
        text.count("| TP4 · max-num-seqs=64 · X=1 |") == text.count("| TP4 · max-num-seqs=128 · X=1 |") == 2
    )
    assert "variant" not in text


def test_each_axis_is_a_column_of_the_csv(tmp_path):
    export(save(tmp_path / "r", AXES), "csv", out := tmp_path / "points.csv")
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert [row["axes.args.max-num-seqs"] for row in rows] == ["64", "128"]
    assert json.loads(rows[0]["axes"]) == AXES[0]["axes"]


@pytest.mark.parametrize(
    ("columns", "method"),
    [
        ({"measure": "steady"}, "steady"),
        ({"request_rate": 2.0}, "open loop"),
        ({"load": '{"trace_speed": 1.0}'}, "open loop"),
    ],
)
def test_one_series_has_a_curve_and_a_ranking_for_each_method(tmp_path, columns, method):
    results = save(tmp_path, [point(4), point(8), point(16, **columns)], limits={"p99_ttft_ms": 1e6})
    names = Names(results.points)
    assert [len(chart.traces[1]["x"]) for chart in Curves(results, names).throughput()] == [2, 1]
    closed, other = ranking_section(results, names).tables
    assert "c=8" in closed.rows[0] and other.title == f"random 1024/1024 ({method})"


@pytest.mark.parametrize("columns", [{"measure": "steady"}, {"load": '{"output_tokens": [8, 8]}'}])
def test_an_arm_that_was_rerun_alone_with_another_load_gets_no_verdict(tmp_path, columns):
    results = save(tmp_path, repeats([100, 100.1]) + repeats([200, 200.1], arm="other", **columns))
    assert set(judge_arms(results).all()) <= {Verdict.NOT_MEASURED, Verdict.NOT_COMPARABLE}


def test_a_steady_run_is_not_compared_with_a_fixed_count(tmp_path):
    with pytest.raises(UsageError, match="steady state"):
        compare(save(tmp_path / "a", [point()]), save(tmp_path / "b", [point(measure="steady")]))


def test_steady_rows_are_not_exported_as_inferencex_results(tmp_path):
    out = tmp_path / "out.json"
    assert "1 result; 1 steady and left out" in export(save(tmp_path / "a", BOTH), "inferencex", out)
    with pytest.raises(UsageError, match="only steady-state points"):
        export(save(tmp_path / "b", BOTH[1:]), "inferencex", out)


@pytest.mark.parametrize(
    ("columns", "thin"),
    [({"thin_percentiles": ["p99_ttft_ms"]}, True), ({"completed": 99}, True), ({"completed": 100}, False)],
)
def test_a_percentile_of_too_few_requests_is_marked(tmp_path, columns, thin):
    results = save(tmp_path, [point(p99_ttft_ms=332, **columns)], limits={"p99_ttft_ms": 400})
    text = markdown(results)
    assert ("| 332.0\\* |" in text) == ("too few requests for that percentile" in text) == thin
    if "thin_percentiles" in columns:
        assert "| not known |" in text and "too few requests for p99_ttft_ms" in "".join(
            closing_lines(results)
        )


def test_a_warning_is_pointed_to_wherever_its_point_is_shown(tmp_path):
    buffered = point(median_tpot_ms=None, warnings=["Replies were buffered."])
    results = save(tmp_path, [buffered], limits={"median_tpot_ms": 50})
    for text in (markdown(results), "".join(closing_lines(results))):
        assert "Replies were buffered." in text and text.count("see warnings") == 2
    assert "median_tpot_ms was not measured" in markdown(results)
    [chart] = Curves(results, Names(results.points)).throughput()
    assert "see warnings" in chart.traces[-1]["name"]
