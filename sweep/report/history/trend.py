"""Follows each point through a series of runs, and finds the runs at which it changed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sweep.analysis.fairness import work_of
from sweep.analysis.matching import place_of
from sweep.analysis.rows import average, distinct, grouped, in_grid_order, succeeded
from sweep.analysis.steps import Step, find_steps
from sweep.columns import EvalRow, PointRow
from sweep.metrics import fault_of, higher_is_better, metric_of
from sweep.report.formatting import or_whole_server
from sweep.store.failures import failures_among
from sweep.store.runs import Run


@dataclass(frozen=True)
class Reading:
    run: Run
    rows: list[PointRow]  # the repeats
    value: float


@dataclass(frozen=True)
class Track:
    """One metric of one point, in each run that measured it."""

    metric: str
    arm: str | None  # None if no run has several
    readings: list[Reading]

    @property
    def rows(self) -> list[PointRow]:
        return self.readings[-1].rows


@dataclass(frozen=True)
class Change:
    track: Track
    step: Step

    @property
    def first(self) -> Reading:
        """The first reading at the new level."""
        return self.track.readings[self.step.index]

    @property
    def previous(self) -> Reading:
        return self.track.readings[self.step.index - 1]

    @property
    def relative(self) -> float:
        return math.expm1(self.step.after - self.step.before)

    @property
    def worse(self) -> bool:
        return (self.relative > 0) != higher_is_better(self.track.metric)

    @property
    def is_regression(self) -> bool:
        return self.worse and self.step.stands


@dataclass(frozen=True)
class Trend:
    runs: Sequence[Run]
    tracks: list[Track]
    changes: list[Change]  # in order of time, and the largest first within a run
    new_failures: list[PointRow | EvalRow]  # failed in the newest run, and succeeded in an earlier one
    notes: Sequence[str] = ()  # about the folders that were passed over

    @property
    def followed(self) -> list[Track]:
        return [track for track in self.tracks if len(track.readings) > 1]

    @property
    def regressed(self) -> bool:
        """A newest run that measured nothing does not show that all is well."""
        newest = self.runs[-1].results
        worse = any(change.is_regression for change in self.changes)
        return worse or bool(self.new_failures) or not (newest.points or newest.evals)


def find_trend(runs: Sequence[Run], metrics: Sequence[str] = (), margin: float | None = None) -> Trend:
    """`runs` are oldest first. `metrics` and `margin` replace those of the newest."""
    newest, changes, tracks = runs[-1].results.run, [], []
    every_point = [row for run in runs for row in run.results.points]
    for metric in distinct(or_whole_server(name, every_point) for name in metrics or newest.deciding_metrics):
        found = _tracks(runs, metric)
        logs = [[math.log(reading.value) for reading in track.readings] for track in found]
        all_steps = find_steps(logs, newest.margin if margin is None else margin)
        changes += [Change(track, s) for track, steps in zip(found, all_steps, strict=True) for s in steps]
        tracks += found
    changes.sort(key=lambda change: (change.first.run.started_at, -abs(change.relative)))
    return Trend(runs, tracks, changes, _new_failures(runs))


def _tracks(runs: Sequence[Run], metric: str) -> list[Track]:
    """A point that is given other work starts a new track. One that a slow client held back is skipped."""
    by_arm = any(len(run.results.run.arms) > 1 for run in runs)
    tracks: dict[object, Track] = {}
    for run in runs:
        usable = [r for r in run.results.points if not fault_of(r) and (metric_of(r, metric) or 0) > 0]
        places = grouped(in_grid_order(succeeded(usable)), lambda row: (place_of(row), work_of(row)))
        for place, rows in places.items():
            for arm in distinct(arm for row in rows for arm in row["arms"]):
                own, name = [row for row in rows if arm in row["arms"]], arm if by_arm else None
                track = tracks.setdefault((place, name), Track(metric, name, []))
                track.readings.append(Reading(run, own, average(own, metric) or 0))
    return list(tracks.values())


def _new_failures(runs: Sequence[Run]) -> list[PointRow | EvalRow]:
    def rows_of(run: Run) -> list[PointRow | EvalRow]:
        return [*run.results.points, *run.results.evals]

    worked = {(place_of(row), row["arm"]) for run in runs[:-1] for row in succeeded(rows_of(run))}
    return [row for row in failures_among(rows_of(runs[-1])) if (place_of(row), row["arm"]) in worked]
