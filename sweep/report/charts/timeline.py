"""What happened over time: on each node's GPUs during the run, and in the server during each point."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sweep.analysis.hardware import bottleneck_of
from sweep.analysis.kv_cache import MOSTLY, has_a_lasting_queue, is_full
from sweep.analysis.names import Names, joined
from sweep.analysis.rows import grouped, run_of
from sweep.columns import BootRow, EvalRow, PointRow, SampleRow
from sweep.columns.schema import SAMPLES
from sweep.core.words import counted
from sweep.report.charts.chart import BAD, CLOUD, GOOD, GRID, Chart, Json, axis, layout, plain, short
from sweep.report.sections.hardware import boot_phases
from sweep.store.files import DamagedFile
from sweep.store.results import Results

# Later ones are drawn over earlier ones.
_COLOURS = {
    "server up, idle": CLOUD,
    "boot": "#f0a63c",
    "failed boot": BAD,
    "load": "#2563eb",
    "profile": "#9333ea",
    "evals": GOOD,
}
_MAX_PAUSE = timedelta(minutes=10)
_LANE = 0.8  # of the distance between two nodes
Numbers = NDArray[np.float64]
_TimedRow = PointRow | EvalRow | BootRow
_MAX_POINTS = 400  # more would make the page slow to write and to open
_MAX_MARKS = 150  # in one line of one chart
_SAMPLED = {  # each plot's title, and its columns
    "Requests in the worker": ("running", "waiting"),
    "Share of the KV cache in use": ("kv_use",),
    "Preemptions so far": ("preemptions",),
    "Power, W": ("power_w",),
}
_THROTTLED = 0.25


@dataclass(frozen=True)
class Span:
    activity: str
    row: _TimedRow
    node: str
    gpu_ids: Sequence[str]  # empty if the server has no GPUs, or if they are not known
    start: datetime
    end: datetime


class Clock:
    """Minutes into the run. A resumed run would be mostly blank, so long pauses are cut out."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._starts: list[datetime] = []
        self._origins: list[datetime] = []
        busy_until = origin = min(span.start for span in spans)
        for span in sorted(spans, key=lambda span: span.start):
            if span.start - busy_until > _MAX_PAUSE:
                origin += span.start - busy_until
            self._starts.append(span.start)
            self._origins.append(origin)
            busy_until = max(busy_until, span.end)

    def minutes(self, moment: datetime) -> float:
        return (moment - self._origins[bisect_right(self._starts, moment) - 1]) / timedelta(minutes=1)


def timeline_charts(results: Results, names: Names) -> list[Chart]:
    spans = list(_spans(results))
    if not spans:
        return []
    clock = Clock(spans)
    gpus = {
        node: sorted({gpu for span in on_node for gpu in span.gpu_ids}, key=lambda gpu: (len(gpu), gpu))
        for node, on_node in sorted(grouped(spans, lambda span: span.node).items())
    }
    end = clock.minutes(max(span.end for span in spans))
    lanes = list(range(len(gpus)))
    on_nodes = [[span.row for span in spans if span.node == node] for node in gpus]
    traces = [
        _bars("idle", GRID, y=lanes, x=[end] * len(lanes), width=_LANE, hoverinfo="skip", about=on_nodes)
    ]
    traces[0]["filteredName"] = "idle, or filtered out"
    by_activity = grouped(spans, lambda span: span.activity)
    for activity, colour in _COLOURS.items():
        if alike := by_activity.get(activity):
            places = [_place(span, gpus) for span in alike]
            bars = {
                "base": [clock.minutes(span.start) for span in alike],
                "x": [(span.end - span.start) / timedelta(minutes=1) for span in alike],
                "y": [centre for centre, _ in places],
                "width": [width for _, width in places],
                "hovertext": [_hover(span, names) for span in alike],
                "about": [[span.row] for span in alike],
            }
            traces.append(_bars(activity, colour, hoverinfo="text", **bars))
    x = axis("Minutes into the run (long pauses are cut)")
    y = axis(
        tickvals=lanes, ticktext=list(map(plain, gpus)), autorange="reversed", showgrid=False, zeroline=False
    )
    height = min(170 + 56 * len(lanes), 1200)
    frame = layout("Nodes and their GPUs", x, y, height=height, barmode="overlay")
    return [Chart(traces, frame, wide=True)]


def _spans(results: Results) -> Iterator[Span]:
    never_ready = {boot["boot_id"] for boot in results.boots if not boot["ready_at"]}
    for activity, rows in (("load", results.points), ("evals", results.evals)):
        for row in rows:
            if row["boot_id"] not in never_ready:
                yield from _span(activity, row, row["started_at"], row["finished_at"])
    profiled = grouped(results.profiled, lambda row: row["boot_id"])
    for boot in results.boots:
        ready, end = boot["ready_at"], boot["finished_at"]
        yield from _span("boot" if ready else "failed boot", boot, boot["started_at"], ready or end)
        yield from _span("server up, idle", boot, ready, end)
        # The page lists no profiled point, so its boot stands for it.
        for row in profiled.get(boot["boot_id"], []):
            yield from _span("profile", boot, row["started_at"], row["finished_at"])


def _span(activity: str, row: _TimedRow, start: datetime | None, end: datetime | None) -> list[Span]:
    """One for each of the server's nodes. A row names its GPUs only on the first, so it fills the others."""
    if not (row["node"] and start and end):
        return []
    first, *others = row["node"].split(",")
    spans = [Span(activity, row, first, row["gpu_ids"] or (), start, end)]
    return spans + [Span(activity, row, node, (), start, end) for node in others]


def _place(span: Span, gpus: dict[str, list[str]]) -> tuple[float, float]:
    """The centre and width of a server's share of its node's lane."""
    lane, on_node = list(gpus).index(span.node), gpus[span.node]
    held = [on_node.index(gpu) for gpu in span.gpu_ids]
    low, high = (min(held) / len(on_node), (max(held) + 1) / len(on_node)) if held else (0, 1)
    return lane + _LANE * ((low + high) / 2 - 0.5), _LANE * (high - low)


def _bars(name: str, colour: str, **options: object) -> Json:
    return {"type": "bar", "orientation": "h", "name": name, "marker": {"color": colour}, **options}


def _hover(span: Span, names: Names) -> str:
    row = span.row
    subject = names.server([row]) if "ready_at" in row else names.point_or_eval(row)
    took = f"{span.activity}: {(span.end - span.start).total_seconds():,.0f} s"
    phases = boot_phases(row) if "ready_at" in row and span.activity.endswith("boot") else {}
    parts = [f"{title.lower()}: {seconds:,.0f} s" for title, seconds in phases.items()]
    return plain(joined(subject, names.arm(row)), took, *parts, f"{span.start:from %F %T} UTC")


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
    window = _window(row, results.run.limits)
    with suppress(DamagedFile):
        samples = results.samples(row)
    with suppress(DamagedFile):
        requests = results.requests(row, ["start_s", "ttft_ms", "e2el_ms"])
        plots += _request_plots(requests, window if row["measure"] == "steady" else None)
    plots += _worker_plots(samples)
    drawn = [
        plot | {"lines": lines}
        for plot in plots
        if (lines := [one for one in plot["lines"] if any(one["y"])])
    ]
    return {"plots": drawn, "cause": cause_of(row, samples), "window": window}


def _window(row: PointRow, limits: Collection[str]) -> Json | None:
    """The part of a point that its figures rest on, unless that is the whole."""
    start, seconds = row["window_start_s"], row["window_s"]
    if start is None or seconds is None:
        return None
    window = {"start": start, "end": start + seconds}
    where = f"shaded, from {start:,.1f} s to {start + seconds:,.1f} s"
    if row["measure"] == "steady":
        note = f"The figures cover the steady window, which is {where}. Requests outside it are not drawn."
        return window | {"note": note}
    if row["after_burst_ms"] and limits:
        return window | {"note": f"Judged values leave out the opening burst. Their window is {where}."}
    return None


def _request_plots(requests: pa.Table, window: Json | None) -> Iterator[Json]:
    """As in the figures, a window holds a TTFT by its request's start, and an E2EL by its end."""
    start, ttft, e2el = (_values(requests, name) for name in ("start_s", "ttft_ms", "e2el_ms"))
    for name, verb, times, values in (
        ("TTFT", "began", start, ttft),
        ("E2EL", "ended", start + e2el / 1000, e2el),
    ):
        if window:
            values = np.where((times > window["start"]) & (times <= window["end"]), values, np.nan)
        title = f"{name} of each request, by when it {verb}, ms"
        yield {"title": title, "mode": "markers", "lines": [_line("", times, values)]}


def _worker_plots(samples: Sequence[SampleRow]) -> list[Json]:
    by_worker = grouped(samples, lambda sample: sample["worker"])
    tables = {worker: pa.Table.from_pylist(own, SAMPLES) for worker, own in by_worker.items()}
    return [
        {
            "title": title,
            "mode": "lines",
            "lines": [
                _line(
                    f"{worker} {column}".strip() if len(columns) > 1 else worker,
                    _values(table, "time_s"),
                    _values(table, column),
                )
                for worker, table in tables.items()
                for column in columns
            ],
        }
        for title, columns in _SAMPLED.items()
    ]


def _values(table: pa.Table, column: str) -> Numbers:
    return np.array(table[column].to_numpy(), dtype=float)


def _line(name: str, times: Numbers, values: Numbers) -> Json:
    """Of many values, it keeps the highest in each stretch of time, so that no peak is lost."""
    rows = np.array([times, values])
    rows = rows[:, ~np.isnan(rows).any(axis=0)]  # not with Arrow's own functions, which are slow to import
    times, values = rows[:, rows[0].argsort(kind="stable")]
    if len(values) > _MAX_MARKS:
        peaks = [part[values[part].argmax()] for part in np.array_split(np.arange(len(values)), _MAX_MARKS)]
        times, values, name = times[peaks], values[peaks], f"{name} (peaks only)".strip()
    return {"name": name, "x": times.round(2).tolist(), "y": list(map(short, values.tolist()))}


def cause_of(point: PointRow, samples: Sequence[SampleRow]) -> str | None:
    sentences = [
        f"On {worker}, {cause}." if worker else f"{cause[0].upper()}{cause[1:]}."
        for worker, own in grouped(samples, lambda sample: sample["worker"]).items()
        for cause in _causes(own)
    ]
    if bottleneck := bottleneck_of(point, samples):
        sentences.insert(0, f"The {bottleneck.side} side is the bottleneck: {bottleneck.evidence}.")
    if (throttled := point["throttled_fraction"] or 0) >= _THROTTLED:
        sentences.append(f"The GPUs were held back by their power or heat limit {throttled:.0%} of the time.")
    return " ".join(sentences) or None


def _causes(samples: Sequence[SampleRow]) -> Iterator[str]:
    queued = [sample for sample in samples if sample["waiting"]]
    longest = counted(max(sample["waiting"] or 0 for sample in samples), "request")
    if preempted := max(sample["preemptions"] or 0 for sample in samples):
        verb = "was" if preempted == 1 else "were"
        yield f"the KV cache was full, and there {verb} {counted(preempted, 'preemption')}"
    elif has_a_lasting_queue(samples):
        batches = [sample["running"] or 0 for sample in queued]
        if any(map(is_full, queued)):
            yield f"the KV cache was full, so up to {longest} waited"
        elif max(batches) and batches.count(max(batches)) > MOSTLY * len(queued):
            yield f"the batch never grew past {counted(max(batches), 'request')}, so up to {longest} waited"
        else:
            yield f"up to {longest} waited in the queue for most of the point"
