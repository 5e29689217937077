"""Which loads each server carries within the user's limits, going by all its repeats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from sweep.analysis.limits import LimitCheck, Meets, check_limits
from sweep.analysis.names import load_name
from sweep.analysis.rows import average, failed_an_eval, grouped, line_of, load_level
from sweep.analysis.validity import valid_rows
from sweep.columns import PointRow
from sweep.core.errors import Fault, Status
from sweep.core.words import counted

_SECONDS_AN_HOUR = 3600


@dataclass(frozen=True)
class Level:
    """The repeats of one load on one server, and whether the server carries that load."""

    rows: list[PointRow]
    check: LimitCheck


@dataclass(frozen=True)
class Capacity:
    """How much load one server carries within the limits. With no limits, it only has to work."""

    tried: list[PointRow]
    limits: Mapping[str, float]

    @cached_property
    def levels(self) -> list[Level]:
        """From the lightest load to the heaviest."""
        by_load = sorted(grouped(self.tried, load_level).items())
        return [Level(rows, self._check(rows)) for _, rows in by_load]

    @cached_property
    def carried(self) -> list[list[PointRow]]:
        """The valid repeats of each load that the server carries."""
        return [valid_rows(level.rows) for level in self.levels if level.check.answer is Meets.YES]

    @property
    def highest(self) -> list[PointRow]:
        """The valid repeats of the heaviest load that the server carries, if there is one."""
        return self.carried[-1] if self.carried else []

    def peak(self, metric: str) -> list[PointRow]:
        """The valid repeats of the carried load with the most throughput. Past it, a server slows down."""
        measured = [rows for rows in reversed(self.carried) if average(rows, metric)]
        return max(measured, key=lambda rows: average(rows, metric) or 0, default=[])

    @property
    def next_level(self) -> Level | None:
        """The lightest load that was tried above the highest. If there is none, the server may carry more."""
        if not self.highest:
            return self.levels[0] if self.levels else None
        highest = load_level(self.highest[0])
        return next((level for level in self.levels if load_level(level.rows[0]) > highest), None)

    @property
    def undecided(self) -> Level | None:
        """The next load, if nothing shows whether the server carries it. `highest` is then a lower bound."""
        above = self.next_level
        return above if above and above.check.answer is Meets.UNDECIDED else None

    @property
    def deciding(self) -> list[PointRow]:
        """The points on either side of the limits, on which the answer rests."""
        return [*self.highest, *(self.next_level.rows if self.next_level else [])]

    def _check(self, rows: Sequence[PointRow]) -> LimitCheck:
        row, level = rows[0], load_level(rows[0])
        if failed_an_eval(*rows):
            return LimitCheck(Meets.NO, "the server failed an eval")
        check = check_repeats(rows, self.limits)
        if check.answer is not Meets.YES:
            return check
        if self._lightest_crash and load_level(self._lightest_crash) < level:
            return LimitCheck(Meets.NO, f"the server had failed at {load_name(self._lightest_crash)}")
        if any(missed < level and met < level for missed, met in self._ends_of_repeats):
            return LimitCheck(Meets.NO, "another repeat missed at a lighter load")
        if self.limits and not _was_reached(row):
            return LimitCheck(Meets.UNDECIDED, f"only {counted(row['num_requests'] or 0, 'request')} ran")
        return check

    @cached_property
    def _lightest_crash(self) -> PointRow | None:
        return min(filter(is_crash, self.tried), key=load_level, default=None)

    @cached_property
    def _ends_of_repeats(self) -> list[tuple[tuple[float, float], tuple[float, float]]]:
        """For each repeat that missed the limits: its lightest miss, and the heaviest load that met them.

        The repeats of a search try different loads, and the luckiest of them must not set the answer.
        """
        ends = []
        for rows in grouped(valid_rows(self.tried), lambda row: row["repeat"]).values():
            answers = grouped(rows, lambda row: check_limits(row, self.limits).answer)
            if Meets.NO in answers:
                met = max(map(load_level, answers.get(Meets.YES, [])), default=(-1, -1))
                ends.append((min(map(load_level, answers[Meets.NO])), met))
        return ends


def capacities(points: Sequence[PointRow], limits: Mapping[str, float]) -> list[Capacity]:
    return [Capacity(rows, limits) for rows in grouped(points, line_of).values()]


def check_repeats(rows: Sequence[PointRow], limits: Mapping[str, float]) -> LimitCheck:
    """One repeat that misses the limits is enough for a no. A repeat that is undecided has no say."""
    order = [Meets.NO, Meets.YES, Meets.UNDECIDED]
    return min((check_limits(row, limits) for row in rows), key=lambda check: order.index(check.answer))


def is_crash(row: PointRow) -> bool:
    """Whether the server failed so badly that it needed another boot."""
    return Status(row["status"]).fault is Fault.RECIPE and row["status"] != Status.REQUESTS_FAILED


def cost_per_million_tokens(gpu_hour_price: float | None, per_gpu: float | None) -> float | None:
    """The cost of a million tokens, at this many tokens a second for each GPU."""
    if gpu_hour_price is None or not per_gpu:
        return None
    return gpu_hour_price * 1e6 / (per_gpu * _SECONDS_AN_HOUR)


def _was_reached(row: PointRow) -> bool:
    """A point with fewer requests than users says nothing about that many users."""
    requests = row["num_requests"]
    return bool(row["request_rate"]) or requests is None or (row["concurrency"] or 0) <= requests
