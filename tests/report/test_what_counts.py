"""Rows that do not count are shown and marked, and whatever leaves a row out says so."""

import csv
import html

import pytest

from sweep.analysis.names import Names
from sweep.cli.run import closing_lines
from sweep.report.charts.curves import Curves, hit_rate_charts
from sweep.report.charts.timeline import during_points, timeline_charts
from sweep.report.export import export
from sweep.report.write import write_reports
from tests.report.runs import LAYOUTS, START, line_with, open_loop, point, report, save, schedule

LIMITS = {"median_tpot_ms": 25}
REASON = "Other programs kept the server from its CPUs."
SPOILED = {"valid": False, "invalid_reason": REASON}


def everywhere(folder, points, **run):
    results = save(folder, points, **run)
    markdown, page = (html.unescape(path.read_text()) for path in write_reports(results))
    return "\n".join(closing_lines(results)), markdown, page


def traces(folder, points):
    results = save(folder, points)
    [chart] = Curves(results, Names(results.points)).throughput()
    return chart, {trace["name"]: trace["y"] for trace in chart.traces}


def replay(layout, output, total, **columns):
    rates = {"total_token_throughput": total * layout[0], "total_token_throughput_per_gpu": total}
    rates |= {"output_throughput": output * layout[0], "p90_e2e_throughput_per_user": 50}
    return point(layout=layout, sessions_played=4, ideal_cache_hit_rate=0.9, **rates | columns)


@pytest.mark.parametrize("limits", [{}, LIMITS])
def test_a_row_that_is_not_valid_is_shown_with_its_reason_and_wins_nothing(tmp_path, limits):
    points = [point(output_throughput=400), point(layout=LAYOUTS[1], output_throughput=8000, **SPOILED)]
    terminal, markdown, _ = texts = everywhere(tmp_path, points, limits=limits)
    for text in texts:
        assert "random 1024/1024: TP4 at c=8, with 100.0 output" in text and "left out: 1 not valid." in text
        assert REASON in text and "1 point measured, 1 not valid." in text
        assert "Remove the cause, and the same command measures it again." in text
    assert "not valid" in line_with(terminal, " 8,000.0 ") and "⚠" not in terminal
    assert "⚠ not valid" in line_with(markdown, "| 8,000 |")
    assert "failed" not in terminal and "### Failures\n" not in markdown


def test_a_row_that_is_not_valid_is_drawn_apart_and_is_on_no_frontier(tmp_path):
    _, drawn = traces(tmp_path, [point(output_throughput=400), point(16, output_throughput=8000, **SPOILED)])
    assert drawn == {"Pareto frontier": [100], "TP4": [100], "⚠ not valid": [2000]}


def test_a_repeat_that_is_not_valid_has_no_part_in_the_mean(tmp_path):
    points = [point(output_throughput=400), point(repeat=1, output_throughput=4, **SPOILED)]
    text = report(tmp_path, points, limits=LIMITS)
    assert "| 1 | TP4 | c=8 | 100.0 |" in text and "⚠ 1 of 2 not valid" in line_with(text, "| c=8 | 400.0 |")


def test_sessions_have_one_winner(tmp_path):
    points = [replay(LAYOUTS[0], output=200, total=5000), replay(LAYOUTS[1], output=100, total=9000)]
    terminal, markdown, _ = texts = everywhere(tmp_path, points, limits=LIMITS)
    assert all("TP8 at c=8, with 9,000 total tok/s per GPU" in text for text in texts)
    assert "| 1 | TP8 | c=8 | 9,000 |" in markdown and "\n   1  TP8 " in terminal


def test_a_server_is_ranked_at_its_fastest_load_within_the_limits(tmp_path):
    past_its_peak = [point(8, output_throughput=4000), point(16, output_throughput=2000)]
    text = report(tmp_path, [*past_its_peak, point(layout=LAYOUTS[1], output_throughput=6000)], limits=LIMITS)
    assert "TP4 at c=8, with 1,000 output" in text and "| 1 | TP4 | c=16 | c=8 | 1,000 |" in text


def test_too_few_requests_leave_a_limit_undecided(tmp_path):
    thin = point(4, p99_ttft_ms=10, completed=4, thin_percentiles=["p99_ttft_ms"])
    terminal, markdown, _ = texts = everywhere(tmp_path, [thin], limits={"p99_ttft_ms": 200})
    assert all("random 1024/1024: not known. Points left out: 1 undecided." in text for text in texts)
    assert "| undecided |" in markdown and line_with(terminal, "  ok  ").endswith("undecided")


def test_the_value_beside_a_verdict_is_the_one_that_was_judged(tmp_path):
    burst = point(p99_ttft_ms=5315, completed=1000, after_burst_ms={"p99_ttft_ms": 395})
    terminal, markdown, _ = everywhere(tmp_path, [burst], limits={"p99_ttft_ms": 400})
    assert "| 1 | TP4 | c=8 | 232.7 | 395.0 |" in markdown and "| 5,315 | 395.0 |" in markdown
    assert line_with(terminal, "  ok  ").split()[-2:] == ["395.0", "yes"] and "5,315" not in terminal


@pytest.mark.parametrize("limits", [{}, LIMITS])
def test_an_overloaded_open_loop_says_so_wherever_it_is_shown(tmp_path, limits):
    points = [point(**open_loop(200, served=66)) | {"concurrency": None}]
    served = "served 66 of the 200 requests a second"
    terminal, markdown, page = everywhere(tmp_path, points, limits=limits)
    for text in (terminal, markdown.partition("## Commands")[0]):
        shown = [line for line in text.splitlines() if "200 req/s" in line]
        assert shown and all(served in line for line in shown)
    assert served in page and "⚠ overloaded" in traces(tmp_path, points)[1]
    assert "1 overloaded" in export(save(tmp_path, points), "csv", tmp_path / "out.csv")
    [row] = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert served in row["overload"]


def test_a_chart_says_what_it_does_not_draw(tmp_path):
    points = [point(1), point(2, status="server_died"), point(4, output_throughput_per_user=None)]
    chart, _ = traces(tmp_path, points)
    assert chart.layout["title"]["subtitle"]["text"] == "Not drawn: 1 failed, 1 without these metrics"
    assert "subtitle" not in traces(tmp_path, points[:1])[0].layout["title"]


def test_a_point_says_that_its_timeline_was_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr("sweep.report.charts.timeline._MAX_POINTS", 1)
    first, second = point(1, started_at=START), point(2, started_at=START)
    assert during_points(save(tmp_path, [first, second])) == {second["row_id"]: {"omitted": True}}


def test_a_headline_counts_the_workloads_that_it_leaves_out(tmp_path):
    assert "leave out 2 more workloads" in report(tmp_path, [point(isl=2**n) for n in range(8)])


def test_a_missing_hit_rate_is_said_to_be_missing(tmp_path):
    text = report(tmp_path, points := [replay(LAYOUTS[0], output=200, total=5000)])
    assert "| 90.0% | not measured |" in text and "The hit rate was not measured at 1 point" in text
    results = save(tmp_path, points)
    [chart] = hit_rate_charts(results, Curves(results, Names(results.points)))
    assert chart.layout["title"]["subtitle"]["text"] == "Not drawn: 1 whose hit rate was not measured"


def test_the_timeline_draws_a_server_on_each_of_its_nodes(tmp_path):
    points = [point(node="a"), point(layout=LAYOUTS[1], node="a,b"), point(layout=LAYOUTS[2], node="b")]
    results = save(tmp_path, points, boots=schedule(points))
    [chart] = timeline_charts(results, Names(results.points))
    load = next(trace for trace in chart.traces if trace["name"] == "load")
    assert chart.layout["yaxis"]["ticktext"] == ["a", "b"]
    assert [y for y, text in zip(load["y"], load["hovertext"], strict=True) if "TP8" in text] == [0, 1]
