"""Each point's change between two arms, with its interval, or over a series of runs."""

import math
from collections.abc import Sequence
from itertools import cycle

from sweep.analysis.names import Names
from sweep.analysis.rows import average, distinct, grouped
from sweep.analysis.statistics import Standard, Verdict
from sweep.analysis.trend import Track
from sweep.analysis.verdicts import SpeedChange, Verdicts
from sweep.columns.meaning import higher_is_better, title_of
from sweep.report.charts.chart import BAD, COLOURS, GOOD, MUTED, Chart, Json, axis, layout, plain, ticks_among
from sweep.report.document import Alert, signed
from sweep.report.formatting import any_thin, percent, troubles
from sweep.report.history import History, track_name

_COLOURS = {Verdict.BETTER: GOOD, Verdict.WORSE: BAD, Verdict.EQUIVALENT: "#2563eb"}
_MAX_LABELS = 130
_ROW_HEIGHT = 22
_MAX_TICKS = 10
_CHANGE_LINE = {"color": MUTED, "width": 1, "dash": "dash"}


def interval_charts(verdicts: Verdicts, names: Names) -> list[Chart]:
    standard = verdicts.standard
    margin = {
        "type": "rect",
        "x0": -standard.margin,
        "x1": standard.margin,
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "fillcolor": "rgba(37, 99, 235, 0.08)",
        "line": {"width": 0},
        "layer": "below",
        "name": "margin",
        "showlegend": True,
    }
    charts = []
    measured = [change for change in verdicts.speed if change.relative is not None]
    for (arm, metric), changes in grouped(measured, lambda change: (change.match.arm, change.metric)).items():
        labelled = len(changes) <= _MAX_LABELS
        order = [_label(change, names) for change in reversed(changes)]
        x = axis(
            f"Change ({'higher' if higher_is_better(metric) else 'lower'} is better)", tickformat="+.1~%"
        )
        y = axis(type="category", categoryarray=order, showticklabels=labelled, showgrid=labelled)
        traces = [
            _trace(verdict, alike, standard, names)
            for verdict, alike in grouped(changes, lambda change: change.verdict(standard)).items()
        ]
        height = 150 + _ROW_HEIGHT * len(changes) if labelled else 600
        title = f"{title_of(metric)}: {arm} against the baseline"
        frame = layout(title, x, y, height=height, shapes=[margin], showlegend=True)
        charts.append(Chart(traces, frame, wide=True))
    return charts


def _label(change: SpeedChange, names: Names) -> str:
    rows = change.match.rows
    label = names.point(rows) + (" (too few requests)" if any_thin(rows, change.metric) else "")
    return plain(signed(Alert(label)) if troubles(rows) else label)


def _trace(verdict: Verdict, changes: Sequence[SpeedChange], standard: Standard, names: Names) -> Json:
    centres, labels = [change.relative or 0 for change in changes], [_label(c, names) for c in changes]
    trace: Json = {
        "name": verdict,
        "x": centres,
        "y": labels,
        "customdata": [change.match.candidate[0]["row_id"] for change in changes],
        "about": [change.match.rows for change in changes],
        "hovertext": [f"{y}<br>{percent(x)}: {verdict}" for x, y in zip(centres, labels, strict=True)],
        "hoverinfo": "text",
        "mode": "markers",
        "marker": {"size": 9, "color": _COLOURS.get(verdict, MUTED)},
    }
    if intervals := [standard.interval(change.estimate) for change in changes if change.estimate]:
        trace["error_x"] = {
            "array": [high - centre for centre, (_, high) in zip(centres, intervals, strict=True)],
            "arrayminus": [centre - low for centre, (low, _) in zip(centres, intervals, strict=True)],
            "color": trace["marker"]["color"],
        }
    return trace


def history_charts(history: History, names: Names) -> list[Chart]:
    trend = history.trend
    places = {run.name: place for place, run in enumerate(history.runs)}
    first_steps = {id(change.track): change.step for change in reversed(trend.changes)}
    colours = cycle(COLOURS)

    def trace(track: Track) -> Json:
        step, readings = first_steps.get(id(track)), track.readings
        every_row = [row for reading in readings for row in reading.rows]
        level = math.exp(step.before) if step else average(every_row, track.metric) or 1
        colour = next(colours) if step else MUTED
        return {
            "name": plain(track_name(track, names)),
            "x": [places[reading.run] for reading in readings],
            "y": [round(reading.value / level - 1, 4) for reading in readings],
            "customdata": [reading.rows[0]["row_id"] for reading in readings],
            "hovertemplate": "%{text}<br>%{y:+.1%}<extra></extra>",
            "mode": "lines+markers",
            "line": {"width": 2 if step else 1, "color": colour},
            "marker": {"size": 6 if step else 3, "color": colour},
            "showlegend": bool(step),
            "meta": None if step else "no change",
        }

    def frame(metric: str) -> Json:
        """The runs in which the metric changed have a line and a bold name. Lasting changes go first."""
        changes = [change for change in trend.changes if change.track.metric == metric]
        changes.sort(key=lambda change: not change.step.lasted)
        changed = distinct(places[change.first.run] for change in changes)[:_MAX_TICKS]
        ticks, runs = ticks_among(len(places), changed, _MAX_TICKS), list(map(plain, places))
        labels = [f"<b>{runs[place]}</b>" if place in changed else runs[place] for place in ticks]
        x = axis("Run", tickvals=ticks, ticktext=labels, zeroline=False)
        y = axis("Change from the point's first level", tickformat="+.1~%")
        line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": _CHANGE_LINE}
        lines = [line | {"x0": place, "x1": place} for place in changed]
        return layout(f"{title_of(metric)} over the runs", x, y, shapes=lines, showlegend=True)

    return [
        Chart(list(map(trace, tracks)), frame(metric), wide=True)
        for metric, tracks in grouped(trend.followed, lambda track: track.metric).items()
    ]
