"""What each node's GPUs were doing: booting, under load, running evals, or idle."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sweep.analysis.names import Names, joined
from sweep.analysis.rows import grouped
from sweep.columns import BootRow, EvalRow, PointRow
from sweep.report.charts.chart import BAD, CLOUD, GOOD, GRID, Chart, Json, axis, layout, plain
from sweep.store.results import Results

# Later ones are drawn over earlier ones.
_COLOURS = {
    "server up, idle": CLOUD,
    "boot": "#f0a63c",
    "failed boot": BAD,
    "load": "#2563eb",
    "evals": GOOD,
}
_MAX_PAUSE = timedelta(minutes=10)
_LANE = 0.8  # of the distance between two nodes
_TimedRow = PointRow | EvalRow | BootRow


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
    traces = [_bars("idle", GRID, y=lanes, x=[end] * len(lanes), width=_LANE, hoverinfo="skip")]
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
    for boot in results.boots:
        ready, end = boot["ready_at"], boot["finished_at"]
        yield from _span("boot" if ready else "failed boot", boot, boot["started_at"], ready or end)
        yield from _span("server up, idle", boot, ready, end)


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
    return plain(joined(subject, names.arm(row)), took, f"{span.start:from %F %T} UTC")
