"""Estimates what a plan will cost, from the runs that lie beside its results directory."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import log
from pathlib import Path
from statistics import median

from sweep.cluster.jobs import point_seconds
from sweep.columns import PointRow, ServerRow
from sweep.errors import UsageError
from sweep.plan.plan import Plan
from sweep.plan.values import Point, Server, Work
from sweep.status import Status
from sweep.store.results import Results
from sweep.words import counted


def describe_cost(plan: Plan, directories: Sequence[Path]) -> Iterator[str]:
    """Nothing is said if no earlier run has measured any of the plan's models on its GPU type."""
    runs = list(_readable(directories))
    kinds = {_kind(work.server) for work in plan.works}
    histories = {kind: history for kind in kinds if (history := _History(runs, kind)).is_usable}
    if not histories:
        return
    own = [run for run in runs if run.directory.resolve() == plan.results_dir.resolve()]
    saved = {row["point_id"] for run in own for row in run.points}
    saved |= {row["check_id"] for run in own for row in run.evals}
    known = [work for work in plan.works if _kind(work.server) in histories]
    left = [rest for work in known if (rest := _left(work, saved))]
    hours = sum(histories[_kind(w.server)].seconds(w) * (w.server.gpus or 1) for w in left) / 3600
    assumed = [history.assumption for history in histories.values()]
    if budget := plan.config.tune.boots:
        tuned = [run.run.tuning for run in own if run.run.tuning and len(left) < len(known)]
        boots = max(budget - sum(outcome["boots"] for outcome in tuned), 0)
        hours *= boots / max(len(left), 1)
        assumed.append(f"It assumes {counted(boots, 'boot')} of an average candidate, none ended early.")
    elif len(left) < len(known):
        assumed.append(f"It leaves out {counted(len(known) - len(left), 'server')} whose rows are saved.")
    if unknown := len(plan.works) - len(known):
        assumed.append(f"It leaves out {counted(unknown, 'server')} unlike any that has run.")
    if untimed := {
        e.eval.name for w in left for e in w.evals if not histories[_kind(w.server)].evals(e.eval.name)
    }:
        assumed.append(f"It leaves out {', '.join(sorted(untimed))}, which no earlier run has timed.")
    unit = "GPU-hours" if any(work.server.gpus for work in known) else "node-hours"
    sources = sorted({str(directory) for history in histories.values() for directory in history.sources})
    figure = f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"
    yield f"About {figure} {unit}{' (simulated)' * plan.config.simulated}, going by {', '.join(sources)}."
    yield from assumed
    yield "A point is timed from the most similar earlier one, scaled by its requests and their lengths."


@dataclass(frozen=True)
class _History:
    """The earlier rows of one model and engine on one GPU type."""

    runs: Sequence[Results]
    kind: tuple[object, ...]

    def _is_alike(self, row: ServerRow) -> bool:
        alike = (row["model"], row["engine"], row["hardware"], row["simulated"]) == self.kind
        return alike and row["status"] == Status.OK and bool(row["started_at"] and row["finished_at"])

    @cached_property
    def sources(self) -> list[Path]:
        return [run.directory for run in self.runs if any(map(self._is_alike, run.points))]

    @cached_property
    def _points(self) -> list[PointRow]:
        """One row for each size of point."""
        rows = (row for run in self.runs for row in run.points if self._is_alike(row) and row["completed"])
        return list({_size(row): row for row in rows}.values())

    @cached_property
    def _boots(self) -> list[float]:
        rows = (row for run in self.runs for row in run.boots if self._is_alike(row))
        return [
            (r["ready_at"] - r["started_at"]).total_seconds()
            for r in rows
            if r["ready_at"] and r["started_at"]
        ]

    @property
    def is_usable(self) -> bool:
        return bool(self._points and self._boots)

    @property
    def assumption(self) -> str:
        model, engine, hardware, _ = self.kind
        return (
            f"A boot of {model} with {engine} on {hardware} is taken to last {median(self._boots):,.0f} s, "
            f"the median of {len(self._boots):,}."
        )

    def evals(self, name: str) -> list[float]:
        rows = (row for run in self.runs for row in run.evals if row["eval"] == name)
        return [_duration(row) for row in rows if self._is_alike(row)]

    def seconds(self, work: Work) -> float:
        evals = sum(median(self.evals(each.eval.name) or [0]) for each in work.evals)
        return median(self._boots) + sum(map(self._point_seconds, work.points)) + evals

    def _point_seconds(self, point: Point) -> float:
        """The scheduler's guess, corrected by how far off it would have been for the most similar row."""
        load = point.load
        size = (
            point.isl or 1,
            point.osl or 1,
            load.concurrency or 1,
            point.server.gpus or 1,
            load.request_rate or 1,
        )
        row = min(
            self._points, key=lambda row: sum(abs(log(a / b)) for a, b in zip(size, _size(row), strict=True))
        )
        requests = row["completed"] or 1
        inputs, outputs = (
            (total or 0) // requests for total in (row["total_input_tokens"], row["total_output_tokens"])
        )
        measured = replace(
            load,
            input_tokens=load.input_tokens and (inputs, inputs),
            output_tokens=load.output_tokens and (outputs, outputs),
            concurrency=row["concurrency"],
            request_rate=row["request_rate"],
            num_requests=requests,
            warmup_requests=0,
            measure="count",
            duration_s=None,
        )
        earlier = replace(point, server=replace(point.server, gpus=row["gpus"]), load=measured, search=None)
        is_timed = load.duration_s and load.measure == "count"
        return point_seconds(point) * (1 if is_timed else _duration(row) / point_seconds(earlier))


def _readable(directories: Sequence[Path]) -> Iterator[Results]:
    for directory in directories:
        with suppress(UsageError):  # a damaged run is no reason to refuse a plan
            yield Results.open(directory)


def _kind(server: Server) -> tuple[object, ...]:
    return server.model, server.engine, server.hardware, server.simulated


def _left(work: Work, saved: set[str]) -> Work | None:
    points = tuple(point for point in work.points if point.id not in saved)
    evals = tuple(each for each in work.evals if each.id not in saved)
    return Work(work.server, points, evals) if points or evals else None


def _size(row: PointRow) -> tuple[float, ...]:
    return (
        row["isl"] or 1,
        row["osl"] or 1,
        row["concurrency"] or 1,
        row["gpus"] or 1,
        row["request_rate"] or 1,
    )


def _duration(row: ServerRow) -> float:
    assert row["started_at"] and row["finished_at"]
    return (row["finished_at"] - row["started_at"]).total_seconds()
