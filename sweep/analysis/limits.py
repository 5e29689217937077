"""Whether a point meets the user's limits, which loads a server carries, and which rows are failures."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from sweep.analysis.names import load_name
from sweep.analysis.rows import Row, average, failed_an_eval, grouped, line_of, load_level, search_of
from sweep.analysis.validity import valid_rows
from sweep.columns import PointRow
from sweep.columns.meaning import metric_of
from sweep.core.errors import Fault, Status
from sweep.core.words import counted

_MIN_SERVED = 0.6  # of the offered rate
_PERCENTILE = re.compile(r"p([\d.]+)_\w+_ms$")
AnyRow = TypeVar("AnyRow", bound=Mapping[str, Any])
_SECONDS_AN_HOUR = 3600


class Meets(Enum):
    YES = auto()
    NO = auto()
    UNDECIDED = auto()


class LimitCheck(NamedTuple):
    answer: Meets
    reason: str = ""  # unless the answer is yes: a clause, such as "p99_ttft_ms is 412, over 200"


def check_limits(row: Row, limits: Mapping[str, float]) -> LimitCheck:
    """Every valid row meets an empty set of limits."""
    status = Status(row["status"])
    if status.fault is Fault.RECIPE:
        return LimitCheck(Meets.NO, f"the server failed ({status})")
    if status is not Status.OK:
        whose = status.fault.name.lower() if status.fault else "run"
        return LimitCheck(Meets.UNDECIDED, f"the {whose} failed ({status})")
    if not row["valid"]:
        return LimitCheck(Meets.UNDECIDED, "the row is not valid")
    if limits and (overloaded := overload(row)):
        return LimitCheck(Meets.NO, overloaded)
    checks = [_check(row, metric, limit) for metric, limit in limits.items()]
    for answer in (Meets.NO, Meets.UNDECIDED):
        if reasons := [check.reason for check in checks if check.answer is answer]:
            return LimitCheck(answer, " and ".join(reasons))
    if limits and _is_too_brief(row) and not row.get("simulated"):
        return LimitCheck(Meets.UNDECIDED, f"the point was {rate_shortfall(row)}")
    return LimitCheck(Meets.YES)


def looks_within(row: Row, limits: Mapping[str, float]) -> bool:
    """Whether a row's figures are within the limits, however little they prove. A search steers by this."""
    if row["status"] != Status.OK or overload(row):
        return False
    values = {metric: judged_value(row, metric) for metric in limits}
    return all(
        value is not None and value <= limits[metric] and not _failures_reach(row, metric)
        for metric, value in values.items()
    )


def judged_value(row: Row, metric: str) -> float | None:
    """The value that a limit on this metric is compared with. It leaves out a counted point's burst."""
    whole = metric_of(row, metric)
    return None if whole is None else (row.get("after_burst_ms") or {}).get(metric, whole)


def strain_of(row: Row, limits: Mapping[str, float]) -> float:
    """The largest of the limited metrics, as a multiple of its limit. It is 0 if none was measured."""
    return max(((judged_value(row, metric) or 0) / limit for metric, limit in limits.items()), default=0)


def overload(row: Row) -> str | None:
    """A clause for an open loop whose server did not keep up."""
    return _served(row) if row.get("overloaded") else None


def rate_shortfall(row: Row) -> str | None:
    """What to say, wherever an open loop's rate is shown, if the server served much less than that."""
    if row.get("overloaded"):
        return f"overloaded: {_served(row)}"
    return f"too brief to show whether it keeps up: {_served(row)}" if _is_too_brief(row) else None


def _is_too_brief(row: Row) -> bool:
    """Its replies went on long after its sending, so the server never had to sustain that rate."""
    share = served_share(row)
    return share is not None and share < _MIN_SERVED


def served_share(row: Row) -> float | None:
    """The rate that an open loop's server served, as a share of the rate that was offered."""
    offered, served = offered_rate(row), row.get("request_throughput")
    return served / offered if offered and served is not None else None


def offered_rate(row: Row) -> float | None:
    return row.get("offered_request_rate") or row.get("request_rate")


def _served(row: Row) -> str:
    served, offered = row["request_throughput"], offered_rate(row)
    return f"the server served {served:.3g} of the {offered:.4g} requests a second that were offered"


def lacks_burst_figures(row: Row, limits: Mapping[str, float]) -> bool:
    """Whether a row seems to miss a limit, in figures that a new measurement would give without the burst."""
    over = (metric for metric, limit in limits.items() if (judged_value(row, metric) or 0) > limit)
    return any(_includes_burst(row, metric) for metric in over) and row["completed"] > row["concurrency"]


def _check(row: Row, metric: str, limit: float) -> LimitCheck:
    value = judged_value(row, metric)
    if value is None:
        return LimitCheck(Meets.UNDECIDED, f"{metric} was not measured")
    if _failures_reach(row, metric):
        return LimitCheck(Meets.NO, f"{metric} falls among the failed requests")
    if row.get("simulated"):  # a rehearsal sends only a few requests, and is there to show what follows
        return LimitCheck(Meets.YES) if value <= limit else _over(metric, value, limit)
    if value > limit and _includes_burst(row, metric):
        return LimitCheck(Meets.UNDECIDED, f"{metric} is {value:,.5g}, but only with the opening burst")
    if value > limit:
        return _over(metric, value, limit)
    # The burst only adds to a latency, so its requests may make up the number if they are within it too.
    burst_is_needed = metric in (row.get("after_burst_thin") or ())
    if metric in (row.get("thin_percentiles") or ()) or (burst_is_needed and row[metric] > limit):
        return LimitCheck(Meets.UNDECIDED, f"there were too few requests for {metric}")
    return LimitCheck(Meets.YES)


def _over(metric: str, value: float, limit: float) -> LimitCheck:
    return LimitCheck(Meets.NO, f"{metric} is {value:,.5g}, over {limit:g}")


def _includes_burst(row: Row, metric: str) -> bool:
    opens_at_once = (row.get("concurrency") or 0) > 1 and not row.get("request_rate")
    is_counted = row.get("measure") != "steady" and bool(row.get("completed"))
    return opens_at_once and is_counted and metric not in (row.get("after_burst_ms") or {})


def _failures_reach(row: Row, metric: str) -> bool:
    """Whether a percentile falls among the failed requests, if those count as the slowest of all."""
    percentile, failed = _PERCENTILE.search(metric.replace("median", "p50")), row.get("failed")
    if not (percentile and failed):
        return False
    return bool(100 * failed >= (100 - float(percentile[1])) * (failed + row["completed"]))


def failures_among(rows: Collection[AnyRow], limits: Mapping[str, float] | None = None) -> list[AnyRow]:
    """The rows that failed or are not valid, except a search's steps that lie beyond its answer."""
    searches = grouped((row for row in rows if row.get("search")), search_of)

    def is_excused(row: AnyRow) -> bool:
        if not (row.get("search") and row.get("started_at")):
            return False
        steps = searches[search_of(row)]
        lighter = [step for step in steps if load_level(step) < load_level(row)]
        if Status(row["status"]).fault is Fault.RECIPE:  # a search is meant to overload its server
            return any(step["status"] == Status.OK for step in lighter)
        if row["status"] != Status.OK or not limits:
            return False
        heavier = [step for step in steps if load_level(step) > load_level(row)]
        if any(check_limits(step, limits).answer is Meets.YES for step in heavier):
            return True
        return any(check_limits(step, limits).answer is Meets.NO for step in lighter)

    return [row for row in rows if not row.get("valid", row["status"] == Status.OK) and not is_excused(row)]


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
