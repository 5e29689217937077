"""Each server's curves: throughput against interactivity, and latency, energy or cache hits against load."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise, product

import numpy as np

from sweep.analysis.best import Dot, dots_at, frontier, frontier_axes, levels_of
from sweep.analysis.hardware import headroom
from sweep.analysis.kv_cache import requests_held
from sweep.analysis.limits import Level, overload
from sweep.analysis.names import Names, joined, load_name, workload_and_gpu_type
from sweep.analysis.rows import (
    average,
    cap_of,
    failed_an_eval,
    grouped,
    in_grid_order,
    line_of,
    newest_of_each_curve,
    played_sessions,
    run_of,
    succeeded,
)
from sweep.analysis.validity import is_spoiled, valid_rows
from sweep.columns import PointRow
from sweep.columns.meaning import title_of
from sweep.core.errors import UsageError
from sweep.report.charts.chart import BAD, COLOURS, INK, MUTED, WARY, Chart, Json, axis, layout, plain
from sweep.report.document import Alert, note_of, signed
from sweep.report.formatting import (
    FAILED_EVAL,
    NOT_VALID,
    OVERLOADED,
    SEE_WARNINGS,
    as_shown,
    exclusion,
    tally_of,
    warned,
)
from sweep.report.overlay import Published, beside, published_names
from sweep.report.sections.measured import hit_rates
from sweep.store.results import Results

_SHAPES = [("circle", "solid"), ("diamond", "dot"), ("square", "dash"), ("triangle-up", "dashdot")]
_STYLES = list(product(_SHAPES, COLOURS))
_MAX_TICKS = 12
_MAX_HEADROOM = 3
_LOAD_AXES = ("request_rate", "concurrency", "mean_concurrency")
_UNRELIABLE, _WARNED = Alert("failed in another repeat or at a lighter load"), Alert(SEE_WARNINGS)
_MARKERS: dict[str, Json] = {
    NOT_VALID: {"symbol": "x-open", "size": 10, "color": BAD},
    FAILED_EVAL: {"symbol": "x", "size": 8, "color": BAD},
    _UNRELIABLE: {"symbol": "cross-open", "size": 10, "color": BAD},
    OVERLOADED: {"symbol": "square-open", "size": 16, "color": BAD, "line": {"width": 2}},
    _WARNED: {"symbol": "circle-open", "size": 17, "color": WARY, "line": {"width": 2}},
}
_CACHE_MARKER = {"symbol": "line-ns-open", "size": 20, "color": INK, "line": {"width": 2}}
_MAX_REQUESTS = 300  # of each point, so that the page stays small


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
                traces += _limit_traces(best, _hover(x, y))
                if y.endswith("_per_gpu"):
                    traces += _published_traces(theirs, published_names(published), _hover(x, y))
                else:
                    missing += ["of InferenceX's, which are for each GPU" for _ in theirs]
                axes = [axis(title_of(column), rangemode="tozero") for column in (x, y)]
                frame = layout(title, *axes, showlegend=True)
                traces += self._cache_marks(dots, frame)
                charts.append(Chart(traces, frame).leaving_out(tally_of(missing)))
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
                chart.traces.extend(self._cache_marks(dots, chart.layout))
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
                "x": [as_shown(dot.x) for dot in shown],
                "y": [as_shown(dot.y) for dot in shown],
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

    def _cache_marks(self, dots: Sequence[Dot], frame: Json) -> list[Json]:
        """A bar across each curve, at the number of requests in flight that fills its KV cache."""
        marks: Json = {"x": [], "y": [], "hovertext": [], "about": []}
        lines = grouped([dot for dot in dots if dot.counts], lambda dot: self.line_name(dot.rows[0]))
        for name, line in lines.items():
            rows = [row for dot in line for row in dot.rows]
            if (held := requests_held(rows)) and (place := _place_at(held, line, frame)):
                marks["x"].append(as_shown(place[0]))
                marks["y"].append(as_shown(place[1]))
                marks["hovertext"].append(plain(name, f"Its KV cache holds {int(held):,} of these requests"))
                marks["about"].append(rows)
        style = {"name": "KV cache is full", "mode": "markers", "hoverinfo": "text", "marker": _CACHE_MARKER}
        return [marks | style] if marks["x"] else []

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


def _place_at(users: float, line: Sequence[Dot], frame: Json) -> tuple[float, float] | None:
    """Where the drawn line passes this concurrency. None if the line does not reach it."""

    def between(start: float, end: float, share: float, name: str) -> float:
        if frame[name].get("type") == "log":
            return float(start * (end / start) ** share)
        return start + (end - start) * share

    column = "mean_concurrency" if line[0].rows[0]["request_rate"] else _load_column(line[0].rows[0])
    for (low, first), (high, second) in pairwise((average(dot.rows, column) or 0, dot) for dot in line):
        if 0 < low <= users <= high and low < high:
            share = math.log(users / low) / math.log(high / low)
            return between(first.x, second.x, share, "xaxis"), between(first.y, second.y, share, "yaxis")
    return None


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
        f"{title_of(name)}: %{{{at}:,.4~f}}" for name, at in ((x, "x"), (y, "y")) if name not in _LOAD_AXES
    ]
    return plain("%{text}", *values) + "<extra></extra>"


def _published_traces(
    published: Sequence[Published], names: Mapping[Published, str], hover: str
) -> list[Json]:
    return [
        {
            "name": plain(name),
            "x": [as_shown(one.per_user) for one in line],
            "y": [as_shown(one.per_gpu) for one in line],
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
        "x": [as_shown(dot.x) for dot in dots],
        "y": [as_shown(dot.y) for dot in dots],
        "mode": "lines+markers",
        "line": {"color": INK, "width": 7},
        "marker": {"color": INK, "size": 15},
        "opacity": 0.16,
        "hoverinfo": "skip",
    }


def _limit_traces(best: Sequence[Dot], hover: str) -> list[Json]:
    """Where the frontier's points would lie at their GPUs' peaks.

    A limit that is far off would squeeze the curves into a corner, so it waits for a click on the legend.
    """
    factors = [(dot, factor) for dot in best if (factor := headroom(dot.rows))]
    if not (limits := frontier([Dot(dot.rows, dot.x * factor, dot.y * factor) for dot, factor in factors])):
        return []
    is_near = max(limits[0].x / best[0].x, limits[-1].y / best[-1].y) <= _MAX_HEADROOM
    trace = {
        "name": "Hardware limit (estimated)",
        "x": [as_shown(dot.x) for dot in limits],
        "y": [as_shown(dot.y) for dot in limits],
        "customdata": [dot.rows[0]["row_id"] for dot in limits],
        "hovertemplate": f"The hardware limit of {hover}",
        "mode": "lines+markers",
        "line": {"color": MUTED, "width": 1.5, "dash": "dash"},
        "marker": {"color": MUTED, "size": 6, "symbol": "circle-open"},
        "visible": True if is_near else "legendonly",
    }
    return [trace]


def _load_column(row: PointRow) -> str:
    return next((column for column in _LOAD_AXES if row.get(column)), "mean_concurrency")


def _axes(load: str, metric: str, dots: Sequence[Dot]) -> tuple[Json, Json]:
    """The load's axis is logarithmic. So is the metric's, if its values span more than a factor of 20."""
    loads, values = sorted({round(dot.x, 2) for dot in dots}), [dot.y for dot in dots]
    x = axis(title_of(load), type="log", tickvals=loads[:: math.ceil(len(loads) / _MAX_TICKS)])
    if 0 < 20 * min(values) < max(values):
        return x, axis(title_of(metric), type="log", dtick="D2", minorloglabels="complete")
    return x, axis(title_of(metric), rangemode="tozero")


def hit_rate_charts(results: Results, curves: Curves) -> list[Chart]:
    charts = []
    for title, rows in _panels(results).items():
        traces, left_out, rows = [], [_why_no_rate(row) for row in rows], valid_rows(rows)
        for name, line in grouped(rows, curves.line_name).items():
            points = list(grouped(line, lambda row: row["cell_id"]).values())
            style = curves.style(line[0])
            faint = style | {"opacity": 0.45, "line": style["line"] | {"dash": "dot"}}
            traces.append(_rates(name, "measured", points, style))
            if any(row["cpu_cache_hit_rate"] for row in line):
                traces.append(_rates(name, "on the GPU", points, faint))
        ideal = {
            "mode": "lines+markers",
            "line": {"color": MUTED, "dash": "dash"},
            "marker": {"symbol": "line-ew-open"},
        }
        levels = sorted(grouped(rows, lambda row: row["concurrency"] or 0).items())
        traces.append(_rates("", "ideal", [level for _, level in levels], ideal))
        y = axis("Hit rate", range=[0, 1.02], tickformat=".0%")
        x = axis("Sessions", type="log", tickvals=[count for count, _ in levels])
        chart = Chart([trace for trace in traces if trace["x"]], layout(title, x, y, showlegend=True))
        charts.append(chart.leaving_out(tally_of(left_out)))
    return charts


def _why_no_rate(row: PointRow) -> str | None:
    if not row["valid"]:
        return exclusion(row)
    return "whose hit rate was not measured" if row["prefix_cache_hit_rate"] is None else None


def uncached_charts(results: Results, curves: Curves) -> list[Chart]:
    """A chart for each server. Requests that lie far above the others missed the cache, or had to queue."""
    charts = []
    for title, rows in _panels(results).items():
        for name, line in grouped(rows, curves.line_name).items():
            firsts = [repeats[0] for repeats in grouped(valid_rows(line), lambda r: r["cell_id"]).values()]
            traces = {row["row_id"]: trace for row in firsts if (trace := _requests(results, row))}
            if found := list(traces.values()):
                known = all(trace["meta"] == "cached_tokens" for trace in found)
                x = axis("Uncached tokens" if known else "Tokens that an ideal cache would lack", type="log")
                frame = layout(f"{title} · {name}", x, axis("TTFT, ms", type="log"), showlegend=True)
                charts.append(Chart(found, frame).leaving_out(_requests_left_out(line, firsts, traces)))
    return charts


def _requests_left_out(line: Sequence[PointRow], firsts: Sequence[PointRow], drawn: Collection[str]) -> str:
    def reason(row: PointRow) -> str | None:
        if not row["valid"]:
            return exclusion(row)
        if row not in firsts:
            return "of a later repeat"
        return None if row["row_id"] in drawn else "with no file of requests"

    is_sampled = any((row["completed"] or 0) > _MAX_REQUESTS for row in firsts)
    sample = f"all but {_MAX_REQUESTS} requests of a point" if is_sampled else None
    return note_of([sample, tally_of(map(reason, line))])


def _panels(results: Results) -> dict[str, list[PointRow]]:
    panels = grouped(in_grid_order(results.points), workload_and_gpu_type)
    return {title: rows for title, rows in panels.items() if any(map(played_sessions, rows))}


def _rates(server: str, kind: str, points: Sequence[Sequence[PointRow]], style: Json) -> Json:
    known = [(rows, rate) for rows in points if (rate := hit_rates(rows)[kind]) is not None]
    name = f"{server}, {kind}" if server else kind.capitalize()
    return {
        "name": plain(name),
        "x": [rows[0]["concurrency"] for rows, _ in known],
        "y": [rate for _, rate in known],
        "customdata": [rows[0]["row_id"] for rows, _ in known],
        "about": [rows for rows, _ in known],
        "hovertext": [plain(name, f"{load_name(rows[0])}: {rate:.1%}") for rows, rate in known],
        "hoverinfo": "text",
        **style,
    }


def _requests(results: Results, row: PointRow) -> Json | None:
    try:
        table = results.requests(row)
    except UsageError:  # a folder may have been copied without its requests
        return None
    names = ["session", "subagent", "turn", "ttft_ms", "input_tokens", "cached_tokens", "ideal_cached_tokens"]
    requests = [each for each in table.select(names).to_pylist() if each["ttft_ms"]]
    # A reply says what was cached only if the server was asked to, and some say nothing for a miss.
    cached = "cached_tokens" if any(each["cached_tokens"] for each in requests) else "ideal_cached_tokens"
    places = np.linspace(0, len(requests) - 1, min(len(requests), _MAX_REQUESTS), dtype=int)
    shown = [requests[place] for place in places]
    return {
        "name": plain(load_name(row)),
        "meta": cached,
        "x": [max(each["input_tokens"] - (each[cached] or 0), 1) for each in shown],
        "y": [round(each["ttft_ms"], 1) for each in shown],
        "customdata": [row["row_id"]] * len(shown),
        "hovertext": [plain(f"{r['session']} {r['subagent'] or 'main'}, turn {r['turn']}") for r in shown],
        "mode": "markers",
        "marker": {"size": 5, "opacity": 0.6},
    }
