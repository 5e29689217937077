"""Whether a point meets the user's limits, and which rows count as failures."""

import re
from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

from sweep.analysis.rows import Row, grouped
from sweep.columns.meaning import metric_of
from sweep.core.errors import Fault, Status

_MIN_SERVED = 0.6  # of the offered rate
_PERCENTILE = re.compile(r"p([\d.]+)_\w+_ms$")
AnyRow = TypeVar("AnyRow", bound=Mapping[str, Any])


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
    offered, served = _offered(row), row.get("request_throughput")
    return bool(offered and served is not None and served < _MIN_SERVED * offered)


def _offered(row: Row) -> float | None:
    return row.get("offered_request_rate") or row.get("request_rate")


def _served(row: Row) -> str:
    served, offered = row["request_throughput"], _offered(row)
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
    searches = grouped((row for row in rows if row.get("search")), _search)

    def is_excused(row: AnyRow) -> bool:
        if not (row.get("search") and row.get("started_at")):
            return False
        steps = searches[_search(row)]
        lighter = [step for step in steps if step["concurrency"] < row["concurrency"]]
        if Status(row["status"]).fault is Fault.RECIPE:  # a search is meant to overload its server
            return any(step["status"] == Status.OK for step in lighter)
        if row["status"] != Status.OK or not limits:
            return False
        heavier = [step for step in steps if step["concurrency"] > row["concurrency"]]
        if any(check_limits(step, limits).answer is Meets.YES for step in heavier):
            return True
        return any(check_limits(step, limits).answer is Meets.NO for step in lighter)

    return [row for row in rows if not row.get("valid", row["status"] == Status.OK) and not is_excused(row)]


def _search(row: Mapping[str, Any]) -> tuple[str, str]:
    return row["server_id"], row["series_id"]
