"""Throughput against interactivity, and latency, energy and acceptance length against load."""

import math
from collections.abc import Mapping, Sequence
from itertools import product

from sweep.analysis.capacity import Level
from sweep.analysis.frontier import Dot, dots_at, frontier, frontier_axes, levels_of
from sweep.analysis.limits import overload
from sweep.analysis.names import Names, joined, workload_and_gpu_type
from sweep.analysis.rows import (
    cap_of,
    failed_an_eval,
    grouped,
    in_grid_order,
    line_of,
    newest_of_each_curve,
    run_of,
    succeeded,
)
from sweep.analysis.validity import is_spoiled
from sweep.columns import PointRow
from sweep.columns.meaning import title_of
from sweep.report.charts.chart import BAD, COLOURS, INK, MUTED, WARY, Chart, Json, axis, layout, plain, short
from sweep.report.document import Alert, signed
from sweep.report.formatting import (
    FAILED_EVAL,
    NOT_VALID,
    OVERLOADED,
    SEE_WARNINGS,
    exclusion,
    tally_of,
    warned,
)
from sweep.report.overlay import Published, beside, published_names
from sweep.store.results import Results

_SHAPES = [("circle", "solid"), ("diamond", "dot"), ("square", "dash"), ("triangle-up", "dashdot")]
_STYLES = list(product(_SHAPES, COLOURS))
_MAX_TICKS = 12
_LOAD_AXES = ("request_rate", "concurrency", "mean_concurrency")
_UNRELIABLE, _WARNED = Alert("failed in another repeat or at a lighter load"), Alert(SEE_WARNINGS)
_MARKERS: dict[str, Json] = {
    NOT_VALID: {"symbol": "x-open", "size": 10, "color": BAD},
    FAILED_EVAL: {"symbol": "x", "size": 8, "color": BAD},
    _UNRELIABLE: {"symbol": "cross-open", "size": 10, "color": BAD},
    OVERLOADED: {"symbol": "square-open", "size": 16, "color": BAD, "line": {"width": 2}},
    _WARNED: {"symbol": "circle-open", "size": 17, "color": WARY, "line": {"width": 2}},
}


class Curves:
    """A chart for each workload and GPU type. A server has the same colour in all of them."""

    def __init__(self, results: Results, names: Names) -> None:
        self._points = in_grid_order(results.points)
        self._levels = grouped(levels_of(self._points), lambda level: workload_and_gpu_type(level.rows[0]))
        self._current = {row["row_id"] for row in newest_of_each_curve(succeeded(results.points))}
        self._line_names: dict[object, str] = {}
        self._colours: dict[object, int] = {}
        colours: dict[str, int] = {}
        for line, rows in grouped(self._points, line_of).items():
            cap = cap_of(rows[0])
            asides = names.arm(rows[0]), f"at most {cap} at once" if cap else None
            self._line_names[line] = joined(
                names.server(rows, without=["hardware"]), *asides, run_of(rows[0])
            )
            # A flag that follows from the lengths gives another server in each chart, but not another colour.
            alike = joined(names.server(rows, without=["hardware", "lengths"]), *asides)
            self._colours[line] = colours.setdefault(alike, len(colours))
        self._servers = len(colours)
        self._ages = {run: age for age, run in enumerate(dict.fromkeys(map(run_of, results.points)))}

    def throughput(self, published: Sequence[Published] = ()) -> list[Chart]:
        """A published result goes on its GPU type's chart, or on all if we have no such chart."""
        charts, gpu_types = [], {row["hardware"] for row in succeeded(self._points)}
        for title, levels in self._levels.items():
            rows = _rows_of(levels)
            x, y = frontier_axes(rows)
            if dots := dots_at(levels, x, y):
                best = frontier([dot for dot in dots if dot.rows[0]["row_id"] in self._current])
                others = gpu_types - {rows[0]["hardware"]}
                theirs = [one for one in beside(published, rows) if one.gpu_type not in others]
                traces, missing = [_frontier_trace(best), *self._traces(dots, x, y)], _not_drawn(rows, dots)
                if y.endswith("_per_gpu"):
                    traces += _published_traces(theirs, published_names(published), _hover(x, y))
                else:
                    missing += ["of InferenceX's, which are for each GPU" for _ in theirs]
                axes = (axis(title_of(column), rangemode="tozero") for column in (x, y))
                charts.append(
                    Chart(traces, layout(title, *axes, showlegend=True)).leaving_out(tally_of(missing))
                )
        return charts

    def against_load(self, *columns: str) -> list[Chart]:
        charts = []
        panels = [
            (title, x, alike)
            for title, levels in self._levels.items()
            for x, alike in grouped(levels, lambda level: _load_column(level.rows[0])).items()
        ]
        for (title, x, levels), y in product(panels, columns):
            if dots := dots_at(levels, x, y):
                chart = Chart(self._traces(dots, x, y), layout(title, *_axes(x, y, dots), height=340))
                if not all(dot.counts for dot in dots):
                    chart.layout["showlegend"] = True
                charts.append(chart.leaving_out(tally_of(_not_drawn(_rows_of(levels), dots))))
        return charts

    def line_name(self, row: PointRow) -> str:
        return self._line_names[line_of(row)]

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
        counting = [dot for dot in dots if dot.counts]
        lines = grouped(counting, lambda dot: self.line_name(dot.rows[0]))
        traces = [trace(name, line, **self.style(line[0].rows[0])) for name, line in lines.items()]
        for mark, marked in grouped(dots, _mark).items():
            if mark:
                traces.append(trace(signed(mark), marked, marker=_MARKERS[mark]))
        return traces

    def style(self, row: PointRow) -> Json:
        """A server keeps its colour from run to run. If there is only one, the runs take the colours."""
        run, servers = run_of(row), self._servers
        stride = math.ceil(servers / len(COLOURS)) * len(COLOURS) if servers > 1 else 1
        (symbol, dash), colour = _STYLES[
            (self._colours[line_of(row)] + stride * self._ages[run]) % len(_STYLES)
        ]
        return {
            "mode": "lines+markers",
            "marker": {"symbol": symbol, "size": 7, "color": colour},
            "line": {"width": 1.5, "dash": dash, "color": colour},
            "meta": None if row["row_id"] in self._current else "earlier runs",
        }


def _rows_of(levels: Sequence[Level]) -> list[PointRow]:
    return [row for level in levels for row in level.rows]


def _mark(dot: Dot) -> str | None:
    """A dot that does not count has only its mark. One that counts has its mark around it."""
    if is_spoiled(dot.rows[0]):
        return NOT_VALID
    if not dot.counts:
        return FAILED_EVAL if failed_an_eval(*dot.rows) else _UNRELIABLE
    if any(map(overload, dot.rows)):
        return OVERLOADED
    return _WARNED if warned(*dot.rows) else None


def _not_drawn(rows: Sequence[PointRow], dots: Sequence[Dot]) -> list[str]:
    """The reason for each row that has no part in any dot."""
    drawn = {row["row_id"] for dot in dots for row in dot.rows}
    return [exclusion(row) or "without these metrics" for row in rows if row["row_id"] not in drawn]


def _hover(x: str, y: str) -> str:
    values = [
        f"{title_of(name)}: %{{{at}:,.4~r}}" for name, at in ((x, "x"), (y, "y")) if name not in _LOAD_AXES
    ]
    return plain("%{text}", *values) + "<extra></extra>"


def _published_traces(
    published: Sequence[Published], names: Mapping[Published, str], hover: str
) -> list[Json]:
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
            grouped(sorted(published, key=lambda one: one.conc), names.__getitem__).items()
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
