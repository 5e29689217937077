"""What each node's GPUs were doing: booting, under load, being checked, or idle."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sweep.report.charts.chart import BAD, GOOD, Chart, Json, axis, layout, plain
from sweep.report.names import Names, arm_name, joined
from sweep.report.rows import grouped
from sweep.store.files import Row
from sweep.store.results import Results

# Later ones are drawn over earlier ones.
_COLOURS = {
    "server up, idle": "#c3cad6",
    "boot": "#f0a63c",
    "failed boot": BAD,
    "load": "#2563eb",
    "checks": GOOD,
}
_LONGEST_PAUSE = timedelta(minutes=10)
_LANE = 0.8  # of the distance between two nodes


@dataclass(frozen=True)
class Span:
    activity: str
    row: Row
    start: datetime
    end: datetime


class Clock:
    """Minutes into the run. A resumed run would be mostly blank, so long pauses are cut out."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._starts: list[datetime] = []
        self._origins: list[datetime] = []
        busy_until = origin = min(span.start for span in spans)
        for span in sorted(spans, key=lambda span: span.start):
            if span.start - busy_until > _LONGEST_PAUSE:
                origin += span.start - busy_until
            self._starts.append(span.start)
            self._origins.append(origin)
            busy_until = max(busy_until, span.end)

    def minutes(self, moment: datetime) -> float:
        return (moment - self._origins[bisect_right(self._starts, moment) - 1]) / timedelta(minutes=1)


def timeline_charts(results: Results, names: Names, simulated: bool) -> list[Chart]:
    spans = _spans(results)
    if not spans:
        return []
    clock = Clock(spans)
    gpus = {
        node: sorted(
            {gpu for span in on_node for gpu in span.row["gpu_ids"] or ()}, key=lambda g: (len(g), g)
        )
        for node, on_node in sorted(grouped(spans, lambda span: span.row["node"]).items())
    }
    end = clock.minutes(max(span.end for span in spans))
    lanes = list(range(len(gpus)))
    traces = [_bars("idle", "#eef0f4", y=lanes, x=[end] * len(lanes), width=_LANE, hoverinfo="skip")]
    by_activity = grouped(spans, lambda span: span.activity)
    for activity, colour in _COLOURS.items():
        if alike := by_activity.get(activity):
            places = [_place(span.row, gpus) for span in alike]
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
    frame = layout("Nodes and their GPUs", x, y, simulated=simulated, height=height, barmode="overlay")
    return [Chart(traces, frame, wide=True)]


def _spans(results: Results) -> list[Span]:
    found = [("load", row, row["started_at"], row["finished_at"]) for row in results.points]
    found += [("checks", row, row["started_at"], row["finished_at"]) for row in results.evals]
    never_ready = {boot["boot_id"] for boot in results.boots if not boot["ready_at"]}
    found = [span for span in found if span[1]["boot_id"] not in never_ready]
    for boot in results.boots:
        activity = "boot" if boot["ready_at"] else "failed boot"
        found.append((activity, boot, boot["started_at"], boot["ready_at"] or boot["finished_at"]))
        found.append(("server up, idle", boot, boot["ready_at"], boot["finished_at"]))
    return [
        Span(activity, row, start, end)
        for activity, row, start, end in found
        if row["node"] and start and end
    ]


def _place(row: Row, gpus: dict[str, list[str]]) -> tuple[float, float]:
    """The centre and width of a server's share of its node's lane."""
    lane, on_node = list(gpus).index(row["node"]), gpus[row["node"]]
    held = [on_node.index(gpu) for gpu in row["gpu_ids"] or ()]
    low, high = (min(held) / len(on_node), (max(held) + 1) / len(on_node)) if held else (0, 1)
    return lane + _LANE * ((low + high) / 2 - 0.5), _LANE * (high - low)


def _bars(name: str, colour: str, **options: object) -> Json:
    return {"type": "bar", "orientation": "h", "name": name, "marker": {"color": colour}, **options}


def _hover(span: Span, names: Names) -> str:
    row = span.row
    subject = names.point([row]) if span.activity == "load" else names.server([row])
    took = f"{span.activity}: {(span.end - span.start).total_seconds():,.0f} s"
    return plain(joined(subject, arm_name(row), row.get("eval")), took, f"{span.start:from %F %T} UTC")
