"""What happened during each point, over time. The page draws it in the point's panel."""

from contextlib import suppress

import numpy as np
import pyarrow as pa

from sweep.columns import PointRow
from sweep.report.charts.chart import Json, short
from sweep.report.rows import run_of
from sweep.store.files import DamagedFile
from sweep.store.results import Results

_MAX_POINTS = 400  # more would make the page slow to write and to open
_MAX_MARKS = 150  # in one line of one chart


def during_points(results: Results) -> dict[str, Json]:
    """By row id, for the newest run only. If it has too many points, those that preempted come first."""
    newest = [row for row in results.points if run_of(row) == run_of(results.points[0]) and row["started_at"]]
    chosen = sorted(newest, key=lambda row: (not row["preemptions"], row["repeat"]))[:_MAX_POINTS]
    return {row["row_id"]: {"plots": plots} for row in chosen if (plots := _plots(results, row))}


def _plots(results: Results, row: PointRow) -> list[Json]:
    """A report needs only the tables of points, so a missing file of details costs just its plots."""
    plots: list[Json] = []
    with suppress(DamagedFile):
        requests = results.requests(row, ["start_s", "ttft_ms", "e2el_ms"])
        lines = [_line(name, requests, "start_s", f"{name.lower()}_ms") for name in ("TTFT", "E2EL")]
        plots.append({"title": "Requests, by when they began, ms", "mode": "markers", "lines": lines})
    return [
        plot | {"lines": lines} for plot in plots if (lines := [one for one in plot["lines"] if one["x"]])
    ]


def _line(name: str, table: pa.Table, time: str, column: str) -> Json:
    """Of many values, it keeps the highest in each stretch of time, so that no peak is lost."""
    kept = table.select([time, column]).drop_null().sort_by(time)
    times, values = kept[time].to_numpy(), kept[column].to_numpy()
    if len(values) > _MAX_MARKS:
        peaks = [part[values[part].argmax()] for part in np.array_split(np.arange(len(values)), _MAX_MARKS)]
        times, values, name = times[peaks], values[peaks], f"{name} (peaks)"
    return {"name": name, "x": times.round(2).tolist(), "y": list(map(short, values.tolist()))}
