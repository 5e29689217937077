"""Throughput against interactivity, and latency, energy and acceptance length against load."""

import math
from collections.abc import Sequence
from itertools import cycle, product

from sweep.columns import PointRow
from sweep.metrics import title_of
from sweep.report.charts.chart import BAD, INK, Chart, Json, axis, layout, plain
from sweep.report.formatting import or_whole_server, rounded
from sweep.report.frontier import Dot, dots_of, frontier
from sweep.report.names import Names, arm_label, joined, load_name, workload_and_gpu_type
from sweep.report.rows import (
    FAILED_EVAL,
    SEE_WARNINGS,
    grouped,
    in_grid_order,
    succeeded,
    warned,
)
from sweep.store.results import Results

_COLOURS = ["#2563eb", "#ea7317", "#12805c", "#9333ea", "#0e9fbf", "#d6336c", "#8a6d1d", "#64748b"]
_SHAPES = [("circle", "solid"), ("diamond", "dot"), ("square", "dash"), ("triangle-up", "dashdot")]
_MAX_LINES = 24  # more cannot be told apart, so they become one cloud
_MAX_TICKS = 12
_LOAD_AXES = ("request_rate", "concurrency", "mean_concurrency")


class Curves:
    """A chart for each workload and GPU type. A server has the same colour in all of them."""

    def __init__(self, results: Results, names: Names) -> None:
        self._run, self._names = results.run, names
        self._points = in_grid_order(succeeded(results.points))
        lines = grouped(self._points, self._line_name)
        self._styles = dict(zip(lines, cycle(product(_SHAPES, _COLOURS))))

    def throughput(self) -> list[Chart]:
        charts = []
        for title, rows in grouped(self._points, workload_and_gpu_type).items():
            x, y = "output_throughput_per_user", or_whole_server("output_throughput_per_gpu", rows)
            if dots := dots_of(rows, x, y):
                traces = [_frontier_trace(frontier(dots)), *self._traces(dots, x, y)]
                axes = (axis(title_of(column), rangemode="tozero") for column in (x, y))
                charts.append(Chart(traces, layout(title, *axes, showlegend=True)))
        return charts

    def against_load(self, *columns: str) -> list[Chart]:
        panels = grouped(self._points, lambda row: (workload_and_gpu_type(row), _load_column(row)))
        return [
            Chart(self._traces(dots, x, y), layout(title, *_axes(x, y, dots), height=340))
            for (title, x), rows in panels.items()
            for y in columns
            if (dots := dots_of(rows, x, y))
        ]

    def _line_name(self, row: PointRow) -> str:
        return joined(self._names.server([row], gpu_type=False), arm_label(row, self._run))

    def _traces(self, dots: Sequence[Dot], x: str, y: str) -> list[Json]:
        def trace(name: str, shown: Sequence[Dot], **style: object) -> Json:
            return {
                "name": plain(name),
                "x": [dot.x for dot in shown],
                "y": [dot.y for dot in shown],
                "customdata": [dot.rows[0]["row_id"] for dot in shown],
                "hovertext": [self._hover(dot, x, y) for dot in shown],
                "hoverinfo": "text",
                "mode": "markers",
                **style,
            }

        trusted = [dot for dot in dots if dot.trusted]
        lines = grouped(trusted, lambda dot: self._line_name(dot.rows[0]))
        if len(lines) > _MAX_LINES:
            traces = [trace(f"{len(lines)} servers", trusted, marker={"size": 4, "opacity": 0.5})]
        else:
            traces = [trace(name, line, **self._style(name)) for name, line in lines.items()]
        if marked := [dot for dot in dots if not dot.trusted]:
            traces.append(trace(FAILED_EVAL, marked, marker={"symbol": "x", "size": 8, "color": BAD}))
        return traces

    def _style(self, name: str) -> Json:
        (symbol, dash), colour = self._styles[name]
        marker = {"symbol": symbol, "size": 7, "color": colour}
        line = {"width": 1.5, "dash": dash, "color": colour}
        return {"mode": "lines+markers", "marker": marker, "line": line}

    def _hover(self, dot: Dot, x: str, y: str) -> str:
        shown = [(name, at) for name, at in ((x, dot.x), (y, dot.y)) if name not in _LOAD_AXES]
        values = [f"{title_of(name)}: {rounded(at)}" for name, at in shown]
        repeats = f"mean of {len(dot.rows)} repeats" if len(dot.rows) > 1 else None
        wary = [f"⚠ {SEE_WARNINGS}"] * warned(*dot.rows)
        return plain(joined(self._line_name(dot.rows[0]), load_name(dot.rows[0]), repeats), *values, *wary)


def _frontier_trace(dots: Sequence[Dot]) -> Json:
    return {
        "name": "Pareto frontier",
        "x": [dot.x for dot in dots],
        "y": [dot.y for dot in dots],
        "mode": "lines+markers",
        "line": {"color": INK, "width": 7},
        "marker": {"color": INK, "size": 15},
        "opacity": 0.16,
        "hoverinfo": "skip",
    }


def _load_column(row: PointRow) -> str:
    return next((column for column in _LOAD_AXES if row.get(column)), "mean_concurrency")


def _axes(load: str, metric: str, dots: Sequence[Dot]) -> tuple[Json, Json]:
    """The load's axis is logarithmic. So is the metric's, if its values span more than a factor of 20."""
    loads, values = sorted({round(dot.x, 2) for dot in dots}), [dot.y for dot in dots]
    x = axis(title_of(load), type="log", tickvals=loads[:: math.ceil(len(loads) / _MAX_TICKS)])
    if 0 < 20 * min(values) < max(values):
        return x, axis(title_of(metric), type="log", dtick="D2", minorloglabels="complete")
    return x, axis(title_of(metric), rangemode="tozero")
