"""What happened during each point, over time, and why it was slow. The page shows both in its panel."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from sweep.analysis.rows import grouped, run_of
from sweep.columns import PointRow, SampleRow
from sweep.columns.schema import SAMPLES
from sweep.core.words import counted
from sweep.report.charts.chart import Json, short
from sweep.store.files import DamagedFile
from sweep.store.results import Results

_MAX_POINTS = 400  # more would make the page slow to write and to open
_MAX_MARKS = 150  # in one line of one chart
_SAMPLED = {  # each plot's title, and its columns
    "Requests in the worker": ("running", "waiting"),
    "Share of the KV cache in use": ("kv_use",),
    "Preemptions so far": ("preemptions",),
    "Power, W": ("power_w",),
}
_FULL = 0.9  # of the KV cache; a request that needs more than the rest has to wait
_MOSTLY = 0.5  # of the samples; a queue that is shorter-lived is the opening burst
_THROTTLED = 0.25


def during_points(results: Results) -> dict[str, Json]:
    """By row id. Only the newest run is drawn. If it has too many points, those that preempted come first."""
    newest = [row for row in results.points if run_of(row) == run_of(results.points[0]) and row["started_at"]]
    chosen = sorted(newest, key=lambda row: (not row["preemptions"], row["repeat"]))[:_MAX_POINTS]
    drawn = {row["row_id"]: found for row in chosen if (found := _during(results, row))["plots"]}
    ids = {row["row_id"] for row in chosen}
    others = (row["row_id"] for row in results.points if row["started_at"] and row["row_id"] not in ids)
    return drawn | {row_id: {"omitted": True} for row_id in others}


def _during(results: Results, row: PointRow) -> Json:
    """A report needs only the tables of points, so a missing file of details costs just its plots."""
    plots: list[Json] = []
    samples: list[SampleRow] = []
    with suppress(DamagedFile):
        samples = results.samples(row)
    with suppress(DamagedFile):
        requests = results.requests(row, ["start_s", "ttft_ms", "e2el_ms"])
        lines = [_line(name, requests, "start_s", f"{name.lower()}_ms") for name in ("TTFT", "E2EL")]
        plots.append({"title": "Requests, by when they began, ms", "mode": "markers", "lines": lines})
    plots += _worker_plots(samples)
    drawn = [
        plot | {"lines": lines}
        for plot in plots
        if (lines := [one for one in plot["lines"] if any(one["y"])])
    ]
    return {"plots": drawn, "cause": cause_of(row, samples)}


def _worker_plots(samples: Sequence[SampleRow]) -> list[Json]:
    by_worker = grouped(samples, lambda sample: sample["worker"])
    tables = {worker: pa.Table.from_pylist(own, SAMPLES) for worker, own in by_worker.items()}
    return [
        {
            "title": title,
            "mode": "lines",
            "lines": [
                _line(f"{worker} {column * (len(columns) > 1)}".strip(), table, "time_s", column)
                for worker, table in tables.items()
                for column in columns
            ],
        }
        for title, columns in _SAMPLED.items()
    ]


def _line(name: str, table: pa.Table, time: str, column: str) -> Json:
    """Of many values, it keeps the highest in each stretch of time, so that no peak is lost."""
    kept = table.select([time, column]).drop_null().sort_by(time)
    times, values = kept[time].to_numpy(), kept[column].to_numpy()
    if len(values) > _MAX_MARKS:
        peaks = [part[values[part].argmax()] for part in np.array_split(np.arange(len(values)), _MAX_MARKS)]
        times, values, name = times[peaks], values[peaks], f"{name} (peaks)"
    return {"name": name, "x": times.round(2).tolist(), "y": list(map(short, values.tolist()))}


def cause_of(point: PointRow, samples: Sequence[SampleRow]) -> str | None:
    sentences = [
        f"On {worker}, {cause}." if worker else f"{cause[0].upper()}{cause[1:]}."
        for worker, own in grouped(samples, lambda sample: sample["worker"]).items()
        for cause in _causes(own)
    ]
    if (throttled := point["throttled_fraction"] or 0) >= _THROTTLED:
        sentences.append(f"The GPUs were held back by their power or heat limit {throttled:.0%} of the time.")
    return " ".join(sentences) or None


def _causes(samples: Sequence[SampleRow]) -> Iterator[str]:
    queued = [sample for sample in samples if sample["waiting"]]
    longest = counted(max(sample["waiting"] or 0 for sample in samples), "request")
    if preempted := max(sample["preemptions"] or 0 for sample in samples):
        verb = "was" if preempted == 1 else "were"
        yield f"the KV cache was full, and there {verb} {counted(preempted, 'preemption')}"
    elif len(queued) > max(_MOSTLY * len(samples), 2):
        batches = [sample["running"] or 0 for sample in queued]
        if any((sample["kv_use"] or 0) >= _FULL for sample in queued):
            yield f"the KV cache was full, so up to {longest} waited"
        elif max(batches) and batches.count(max(batches)) > _MOSTLY * len(queued):
            yield f"the batch never grew past {counted(max(batches), 'request')}, so up to {longest} waited"
        else:
            yield f"up to {longest} waited in the queue for most of the point"
