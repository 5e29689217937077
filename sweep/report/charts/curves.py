"""Throughput against interactivity, and latency, energy and acceptance length against load."""

import math
from collections.abc import Sequence
from itertools import product

from sweep.analysis.frontier import Dot, dots_of, frontier, frontier_axes
from sweep.analysis.names import Names, joined, workload_and_gpu_type
from sweep.analysis.rows import (
    FAILED_EVAL,
    SEE_WARNINGS,
    cap_of,
    distinct,
    grouped,
    in_grid_order,
    newest_of_each_curve,
    run_of,
    succeeded,
    warned,
)
from sweep.columns import PointRow
from sweep.metrics import title_of
from sweep.report.charts.chart import BAD, COLOURS, INK, MUTED, WARY, Chart, Json, axis, layout, plain, short
from sweep.report.overlay import Published, beside
from sweep.store.results import Results

_SHAPES = [("circle", "solid"), ("diamond", "dot"), ("square", "dash"), ("triangle-up", "dashdot")]
_STYLES = list(product(_SHAPES, COLOURS))
_MAX_TICKS = 12
_LOAD_AXES = ("request_rate", "concurrency", "mean_concurrency")


class Curves:
    """A chart for each workload and GPU type. A server has the same colour in all of them."""

    def __init__(self, results: Results, names: Names) -> None:
        measured = succeeded(results.points)
        self._points = in_grid_order(measured)
        self._current = {row["row_id"] for row in newest_of_each_curve(measured)}
        self._server_names = {
            row["row_id"]: joined(
                names.server([row], without=["hardware"]),
                names.arm(row),
                f"at most {cap_of(row)} at once" if cap_of(row) else None,
            )
            for row in self._points
        }
        self._servers = {name: n for n, name in enumerate(distinct(self._server_names.values()))}
        self._ages = {run: age for age, run in enumerate(dict.fromkeys(map(run_of, results.points)))}

    def throughput(self, published: Sequence[Published] = ()) -> list[Chart]:
        """A published result goes on its GPU type's chart, or on all if we have no such chart."""
        charts, gpu_types = [], {row["hardware"] for row in self._points}
        for title, rows in grouped(self._points, workload_and_gpu_type).items():
            x, y = frontier_axes(rows)
            if dots := dots_of(rows, x, y):
                best = frontier([dot for dot in dots if dot.rows[0]["row_id"] in self._current])
                others = gpu_types - {rows[0]["hardware"]}
                theirs = [one for one in beside(published, rows) if one.gpu_type not in others]
                traces = [_frontier_trace(best), *self._traces(dots, x, y)]
                traces += _published_traces(theirs, _hover(x, y)) if y.endswith("_per_gpu") else []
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

    def line_name(self, row: PointRow) -> str:
        return joined(self._server_names[row["row_id"]], run_of(row))

    def _traces(self, dots: Sequence[Dot], x: str, y: str) -> list[Json]:
        def trace(name: str, shown: Sequence[Dot], **style: object) -> Json:
            return {
                "name": plain(name),
                "x": [short(dot.x) for dot in shown],
                "y": [short(dot.y) for dot in shown],
                "customdata": [dot.rows[0]["row_id"] for dot in shown],
                "hovertemplate": hover,
                "mode": "markers",
                **style,
            }

        hover = _hover(x, y)
        trusted = [dot for dot in dots if dot.counts]
        lines = grouped(trusted, lambda dot: self.line_name(dot.rows[0]))
        traces = [trace(name, line, **self.style(line[0].rows[0])) for name, line in lines.items()]
        if doubtful := [dot for dot in trusted if warned(*dot.rows)]:
            ring = {"symbol": "circle-open", "size": 17, "color": WARY, "line": {"width": 2}}
            traces.append(trace(f"⚠ {SEE_WARNINGS}", doubtful, marker=ring))
        if marked := [dot for dot in dots if not dot.counts]:
            traces.append(trace(FAILED_EVAL, marked, marker={"symbol": "x", "size": 8, "color": BAD}))
        return traces

    def style(self, row: PointRow) -> Json:
        """A server keeps its colour from run to run. If there is only one, the runs take the colours."""
        server, run, servers = self._server_names[row["row_id"]], run_of(row), len(self._servers)
        stride = math.ceil(servers / len(COLOURS)) * len(COLOURS) if servers > 1 else 1
        (symbol, dash), colour = _STYLES[(self._servers[server] + stride * self._ages[run]) % len(_STYLES)]
        return {
            "mode": "lines+markers",
            "marker": {"symbol": symbol, "size": 7, "color": colour},
            "line": {"width": 1.5, "dash": dash, "color": colour},
            "meta": None if row["row_id"] in self._current else "earlier runs",
        }


def _hover(x: str, y: str) -> str:
    values = [
        f"{title_of(name)}: %{{{at}:,.4~r}}" for name, at in ((x, "x"), (y, "y")) if name not in _LOAD_AXES
    ]
    return plain("%{text}", *values) + "<extra></extra>"


def _published_traces(published: Sequence[Published], hover: str) -> list[Json]:
    return [
        {
            "name": plain(name),
            "x": [one.per_user for one in line],
            "y": [one.per_gpu for one in line],
            "text": [plain(f"{name} · c={one.conc}") for one in line],
            "hovertemplate": hover,
            "mode": "lines+markers",
            "marker": {"symbol": "star-open", "size": 10, "color": COLOURS[-1 - n % len(COLOURS)]},
            "line": {"width": 1, "dash": "longdash", "color": MUTED},
        }
        for n, (name, line) in enumerate(
            grouped(sorted(published, key=lambda one: one.conc), lambda one: one.name).items()
        )
    ]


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
