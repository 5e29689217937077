"""The heaviest load that each server carries within the user's limits, and what its tokens cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sweep.analysis.rows import (
    average,
    curve_of,
    failed_an_eval,
    grouped,
    load_level,
    succeeded,
)
from sweep.columns import PointRow
from sweep.metrics import fault_of, is_undecided, within_limits
from sweep.status import Status

_SECONDS_AN_HOUR = 3600


@dataclass(frozen=True)
class Capacity:
    """How much load one series of one arm carries within the limits."""

    tried: list[PointRow]
    best: list[PointRow]  # the repeats of the heaviest load within the limits; none if no load meets them
    limits: Mapping[str, float]

    @property
    def next_load(self) -> PointRow | None:
        """The lightest load that was tried above the best. If there is none, the server may carry more."""
        reached = filter(_was_reached, self.tried)
        heavier = [row for row in reached if not self.best or load_level(row) > load_level(self.best[0])]
        return min(heavier, key=load_level, default=None)

    @property
    def deciding(self) -> list[PointRow]:
        """The points on either side of the limits, on which the answer rests."""
        return [*self.best, *filter(None, [self.next_load])]

    @property
    def undecided(self) -> PointRow | None:
        """The next load, if it missed the limits by no fault of the server. `best` is then a lower bound."""
        above = self.next_load
        rows = [row for row in self.tried if above and load_level(row) == load_level(above)]
        missed = [row for row in rows if not _meets(row, self.limits)]
        return missed[0] if missed and all(is_undecided(r, self.limits.items()) for r in missed) else None

    def cost_of_a_million(self, per_gpu: str, gpu_hour_price: Mapping[str, float]) -> float | None:
        return cost_of_a_million(
            gpu_hour_price.get(self.tried[0]["hardware"] or ""), average(self.best, per_gpu)
        )


def cost_of_a_million(gpu_hour_price: float | None, per_gpu: float | None) -> float | None:
    """The cost of a million tokens, at this many tokens a second for each GPU."""
    return (
        gpu_hour_price * 1e6 / (per_gpu * _SECONDS_AN_HOUR)
        if gpu_hour_price is not None and per_gpu
        else None
    )


def capacities(points: Sequence[PointRow], limits: Mapping[str, float]) -> list[Capacity]:
    series = grouped(points, lambda row: (curve_of(row), row["arm"])).values()
    return [Capacity(rows, _heaviest_within(rows, limits), limits) for rows in series]


def undecided_cause(row: PointRow) -> str:
    fault = fault_of(row)
    assert fault
    what = "could not keep up" if row["status"] == Status.OK else f"failed ({row['status']})"
    return f"the {fault.name.lower()} {what}"


def _heaviest_within(rows: Sequence[PointRow], limits: Mapping[str, float]) -> list[PointRow]:
    repeats = grouped(succeeded(rows), lambda row: row["repeat"]).values()
    for level, at_level in sorted(grouped(filter(_was_reached, rows), load_level).items(), reverse=True):
        if all(_meets(row, limits) for row in at_level) and not any(
            _stopped_below(level, repeat, limits) for repeat in repeats
        ):
            return at_level
    return []


def _was_reached(row: PointRow) -> bool:
    """A point with fewer requests than users says nothing about that many users."""
    requests = row["num_requests"]
    return bool(row["request_rate"]) or requests is None or (row["concurrency"] or 0) <= requests


def _meets(row: PointRow, limits: Mapping[str, float]) -> bool:
    return within_limits(row, limits.items()) and not failed_an_eval(row)


def _stopped_below(
    level: tuple[float, float], repeat: Sequence[PointRow], limits: Mapping[str, float]
) -> bool:
    """Whether this repeat's search ended below `level`.

    The repeats of a search try different loads, and the luckiest of them must not set the answer.
    """
    missed_below = any(load_level(row) < level and not _meets(row, limits) for row in repeat)
    return missed_below and not any(load_level(row) >= level and _meets(row, limits) for row in repeat)
