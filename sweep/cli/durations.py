"""How long boots, points and evals take, going by earlier runs of one model and engine on one GPU type."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from math import log
from statistics import median
from typing import NamedTuple

from sweep.cluster.jobs import point_seconds
from sweep.columns import PointRow, ServerRow
from sweep.plan.values import Point, Server, Work
from sweep.status import Status
from sweep.store.results import Results


class Kind(NamedTuple):
    model: str
    engine: str | None
    hardware: str | None
    simulated: bool

    @classmethod
    def of(cls, server: Server) -> "Kind":
        return cls(server.model, server.engine, server.hardware, server.simulated)

    def has(self, row: ServerRow) -> bool:
        alike = (row["model"], row["engine"], row["hardware"], row["simulated"]) == self
        return alike and row["status"] == Status.OK


class Durations:
    """It is false if no earlier run has both booted and measured a server of this kind."""

    def __init__(self, runs: Sequence[Results], kind: Kind) -> None:
        self.sources = [run.directory for run in runs if any(map(kind.has, run.points))]
        self.boots = [_seconds(row, row["ready_at"]) for run in runs for row in filter(kind.has, run.boots)]
        self.evals: dict[str, list[float]] = {}
        for row in (row for run in runs for row in filter(kind.has, run.evals)):
            self.evals.setdefault(row["eval"], []).append(_seconds(row, row["finished_at"]))
        self._points = {
            _size(row["isl"], row["osl"], row["concurrency"], row["request_rate"], row["gpus"]): row
            for run in runs
            for row in filter(kind.has, run.points)
        }

    def __bool__(self) -> bool:
        return bool(self.boots and self._points)

    def seconds(self, work: Work) -> float:
        evals = sum(median(self.evals.get(each.eval.name, [0])) for each in work.evals)
        return median(self.boots) + sum(map(self._point_seconds, work.points)) + evals

    def _point_seconds(self, point: Point) -> float:
        """The scheduler's guess, corrected by how far off it would have been for the most similar row."""
        load = point.load
        if load.duration_s and load.measure == "count":
            return point_seconds(point)
        size = _size(point.isl, point.osl, load.concurrency, load.request_rate, point.server.gpus)
        nearest = min(self._points, key=lambda each: sum(abs(a - b) for a, b in zip(size, each, strict=True)))
        row = self._points[nearest]
        return point_seconds(point) * _seconds(row, row["finished_at"]) / point_seconds(_as_in(row, point))


def _as_in(row: PointRow, point: Point) -> Point:
    """The point, resized to the requests that the row timed."""
    requests = row["completed"] or 1
    inputs = (row["total_input_tokens"] or 0) // requests
    outputs = (row["total_output_tokens"] or 0) // requests
    load = replace(
        point.load,
        input_tokens=point.load.input_tokens and (inputs, inputs),
        output_tokens=point.load.output_tokens and (outputs, outputs),
        concurrency=row["concurrency"],
        request_rate=row["request_rate"],
        num_requests=requests,
        warmup_requests=0,
        measure="count",
        duration_s=None,
    )
    return replace(point, server=replace(point.server, gpus=row["gpus"]), load=load, search=None)


def _size(*measures: float | None) -> tuple[float, ...]:
    return tuple(log(each or 1) for each in measures)


def _seconds(row: ServerRow, until: datetime | None) -> float:
    return (until - row["started_at"]).total_seconds() if until and row["started_at"] else 0
