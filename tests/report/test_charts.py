from datetime import timedelta

import pytest

from sweep.analysis.best import Dot, frontier
from sweep.analysis.names import Names
from sweep.report.charts.timeline import timeline_charts
from tests.report.runs import LAYOUTS, point, save, schedule


def test_the_frontier_leaves_out_beaten_points_and_failed_evals():
    dots = [Dot([point()], x, y) for x, y in [(1, 9), (5, 5), (4, 5), (5, 4), (2, 2), (9, 1)]]
    dots.append(Dot([point()], 10, 10, counts=False))
    assert [(dot.x, dot.y) for dot in frontier(dots)] == [(9, 1), (5, 5), (1, 9)]


def test_the_timeline_shows_each_servers_gpus_and_skips_the_pause_before_a_resume(tmp_path):
    first, resumed = point(), point(layout=LAYOUTS[1])
    boots = schedule([first, resumed])
    for row in (resumed, boots[1]):
        row |= {name: row[name] + timedelta(days=1) for name in row if name.endswith("_at") and row[name]}
    results = save(tmp_path, [first, resumed], boots=boots)
    [chart] = timeline_charts(results, Names(results.points))
    bars = {trace["name"]: trace for trace in chart.traces}
    assert (bars["boot"]["base"], bars["boot"]["x"]) == ([0, 7], [5, 5])
    assert bars["load"]["base"] == [5.25, 12.25]
    assert bars["load"]["width"] == pytest.approx([0.4, 0.8])
    assert bars["idle"]["x"] == [14]


def test_the_timeline_does_not_call_a_profiled_server_idle(tmp_path):
    points = [point(), point(layout=LAYOUTS[1], profiled=True)]
    results = save(tmp_path, points, boots=schedule(points))
    [chart] = timeline_charts(results, Names(results.points))
    bars = {trace["name"]: trace for trace in chart.traces}
    assert [*bars["load"]["base"], *bars["profile"]["base"]] == [
        start + 5.25 for start in bars["boot"]["base"]
    ]
    assert bars["profile"]["x"] == bars["load"]["x"]
