"""Each point's change over a series of runs. The points that changed stand out."""

import math
from itertools import cycle

from sweep.analysis.names import Names
from sweep.analysis.rows import average, grouped
from sweep.analysis.trend import Track
from sweep.columns.meaning import title_of
from sweep.report.charts.chart import COLOURS, MUTED, Chart, Json, axis, layout, plain
from sweep.report.history.history import History
from sweep.report.history.trend_text import track_name

_MAX_TICKS = 10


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

    ticks = list(places)[:: math.ceil(len(places) / _MAX_TICKS)]
    x = axis(
        "Run", tickvals=[places[name] for name in ticks], ticktext=list(map(plain, ticks)), zeroline=False
    )
    y = axis("Change from the point's first level", tickformat="+.1~%")
    return [
        Chart(
            list(map(trace, tracks)),
            layout(f"{title_of(metric)} over the runs", x, y, showlegend=True),
            wide=True,
        )
        for metric, tracks in grouped(trend.followed, lambda track: track.metric).items()
    ]
