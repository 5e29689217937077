"""Replayed sessions: the cache's hit rate against the ideal one, and TTFT against the uncached tokens."""

from collections.abc import Collection, Sequence

import numpy as np

from sweep.analysis.names import load_name, workload_and_gpu_type
from sweep.analysis.rows import grouped, in_grid_order, played_sessions
from sweep.analysis.validity import valid_rows
from sweep.columns import PointRow
from sweep.core.errors import UsageError
from sweep.report.charts.chart import MUTED, Chart, Json, axis, layout, plain
from sweep.report.charts.curves import Curves
from sweep.report.document import note_of
from sweep.report.formatting import exclusion, tally_of
from sweep.report.sections.measured import hit_rates
from sweep.store.results import Results

_MAX_REQUESTS = 300  # of each point, so that the page stays small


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
    known = [(rows[0], rate) for rows in points if (rate := hit_rates(rows)[kind]) is not None]
    name = f"{server}, {kind}" if server else kind.capitalize()
    return {
        "name": plain(name),
        "x": [row["concurrency"] for row, _ in known],
        "y": [rate for _, rate in known],
        "customdata": [row["row_id"] for row, _ in known],
        "hovertext": [plain(name, f"{load_name(row)}: {rate:.1%}") for row, rate in known],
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
