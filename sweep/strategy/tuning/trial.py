"""One boot of one candidate: what to measure on it, when to give up, and what it scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, log
from typing import Any

from sweep.analysis.best import Entry, entry_of, objective
from sweep.analysis.limits import Meets, check_limits, is_crash, judged_value, strain_of
from sweep.analysis.rows import speed_of
from sweep.analysis.validity import valid_rows
from sweep.columns.meaning import metric_of
from sweep.core.errors import Fault, Status
from sweep.model import PlannedEval, Point, Work
from sweep.strategy.grid import Rows
from sweep.strategy.tuning.models import Reading
from sweep.strategy.tuning.room import batch_limit, seems_to_overfill

# Each is a fraction of the best score so far.
_WORTH_AN_EVAL = 0.97
_WORTH_MEASURING = 0.9
_HOPELESS = 0.5

Row = Any  # as the ledger holds it: a column that was not measured may be missing


@dataclass(frozen=True)
class Trial:
    """`loads` are the server's points, or the steps of its search so far. `to_beat` is the best score yet."""

    work: Work
    loads: Sequence[Point]
    rows: Rows
    limits: Mapping[str, float]
    to_beat: float = 0
    is_reference: bool = False  # the other trials are compared with its `drift`, whatever it scores
    drifted: bool = False  # from the starting recipe

    @cached_property
    def points(self) -> list[Point]:
        """The heaviest load goes first, because it shows soonest what the server can reach."""
        ordered = sorted(self._useful_loads, key=_planned_weight, reverse=True)
        left = [point for point in ordered if point.id not in self.rows]
        if left and (self._crashes or self._can_skip(left[0])):
            return [point for point in ordered if point.id in self.rows]
        return ordered

    @property
    def evals(self) -> Sequence[PlannedEval]:
        """Only a trial that could win is worth its evals."""
        done = [each for each in self.work.evals if each.id in self.rows]
        could_win = self.score and self.score >= _WORTH_AN_EVAL * self.to_beat
        passing = not self.drifted and all(self.rows[each.id]["status"] == Status.OK for each in done)
        if self.is_reference and self._served and not self._crashes:
            return self.work.evals
        measuring = any(point.id not in self.rows for point in self.points)
        return self.work.evals if passing and not self._crashes and (measuring or could_win) else done

    @cached_property
    def is_over(self) -> bool:
        items: list[Point | PlannedEval] = [*self.points, *self.evals]
        return all(item.id in self.rows for item in items)

    @property
    def ended_early(self) -> bool:
        """Whether it was given up as hopeless, before it had shown its own best load."""
        return len(self.points) < len(replace(self, to_beat=0).points)

    @property
    def was_booted(self) -> bool:
        """A server that no node could stage, for example because its image does not exist, took none."""
        unstaged = (not row.get("boot_id") and row["status"] != Status.NODE_LOST for row in self.measured)
        return not any(unstaged)

    @cached_property
    def entry(self) -> Entry:
        return entry_of(self.measured, self.limits)

    @cached_property
    def score(self) -> float | None:
        return self.entry.score

    @property
    def is_open(self) -> bool:
        """Whether a load that might raise its score is undecided, for example as its row is not valid."""
        return self.entry.capacity.undecided is not None

    @cached_property
    def misses(self) -> list[Row]:
        return [row for row in self._served if check_limits(row, self.limits).answer is Meets.NO]

    @property
    def can_win(self) -> bool:
        passed = (self.rows.get(each.id, {}).get("status") == Status.OK for each in self.work.evals)
        return self.score is not None and all(passed) and not self.drifted

    @property
    def failed(self) -> bool:
        """Whether the recipe itself does not work: it cannot boot, cannot serve, or fails an eval."""
        evals = [self.rows[each.id] for each in self.work.evals if each.id in self.rows]
        blamed = [Status(row["status"]).fault is Fault.RECIPE for row in self.measured]
        broken = self.score is None and bool(self._crashes or (blamed and all(blamed)))
        return broken or self.drifted or any(Status(row["status"]).fault is Fault.RECIPE for row in evals)

    @property
    def training_score(self) -> float | None:
        """The score that the optimiser is told. Missing the limits narrowly costs less than by far."""
        if self.is_open:
            return None
        if self.score or not self.misses:
            return self.score
        row = min(self.misses, key=_weight)
        nearness = min(limit / (judged_value(row, name) or inf) for name, limit in self.limits.items())
        return _WORTH_MEASURING * _speed(row) * min(max(nearness, 0.25), 1)

    @property
    def readings(self) -> dict[int, Reading]:
        """By their users, the two loads that came nearest to the limits."""
        found = {}
        for row in self._served:
            if row["concurrency"] and (strain := strain_of(row, self.limits)):
                found[row["concurrency"]] = Reading(_speed(row), strain)
        return dict(sorted(found.items(), key=lambda item: abs(log(item[1].strain)))[:2])

    @cached_property
    def measured(self) -> list[Row]:
        return [self.rows[point.id] for point in self.loads if point.id in self.rows]

    @property
    def _useful_loads(self) -> Sequence[Point]:
        """Once a load fills the server, a heavier one only waits longer for the same throughput."""
        beyond = sorted(filter(seems_to_overfill, self.loads), key=_planned_weight)
        for place, point in enumerate(beyond, 1):
            if point.id not in self.rows or self._was_full(self.rows[point.id]):
                heavier = {each.id for each in beyond[place:] if each.id not in self.rows}
                return [each for each in self.loads if each.id not in heavier]
        return self.loads

    def _was_full(self, row: Row) -> bool:
        """The cache may be larger than predicted, or users may pause. An undecided row proves nothing."""
        if check_limits(row, self.limits).answer is Meets.UNDECIDED:
            return False
        in_flight = row.get("mean_concurrency") or row["concurrency"]
        return bool(row.get("queued_for_kv") or in_flight > (batch_limit(self.work.server) or inf))

    @cached_property
    def _served(self) -> list[Row]:
        return [row for row in valid_rows(self.measured) if _speed(row)]

    @cached_property
    def _crashes(self) -> list[Row]:
        """The rows after which the server would need another boot."""
        return list(filter(is_crash, self.measured))

    def _can_skip(self, upcoming: Point) -> bool:
        """Where throughput rises with the load, no lighter load can beat the next heavier one.

        Past its peak a server slows down, so a second point has to show that the curve is rising.
        """
        heavier = [row for row in self._served if _weight(row) > _planned_weight(upcoming)]
        if not heavier:
            return False
        nearest = min(heavier, key=_weight)
        ceiling, others = _speed(nearest), [row for row in self._served if row is not nearest]
        rising = any((_weight(row) > _weight(nearest)) == (_speed(row) > ceiling) for row in others)
        enough = max(self.score or 0, _WORTH_MEASURING * self.to_beat)
        return ceiling <= (enough if rising else _HOPELESS * self.to_beat)


def _weight(row: Row) -> tuple[float, float]:
    return row["request_rate"] or speed_of(row) or inf, row["concurrency"] or inf


def _planned_weight(point: Point) -> tuple[float, float]:
    return point.load.request_rate or point.load.trace_speed or inf, point.load.concurrency or inf


def _speed(row: Row) -> float:
    return metric_of(row, objective([row])) or 0
