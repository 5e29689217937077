"""Whether a point meets the user's limits."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from sweep.metrics import metric_of
from sweep.status import Fault, Status

Row = Mapping[str, Any]

_PERCENTILE = re.compile(r"p([\d.]+)_\w+_ms$")
_OVERLOADED = 0.9  # the share of the offered requests that were served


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
    return LimitCheck(Meets.YES)


def within_limits(row: Row, limits: Mapping[str, float]) -> bool:
    return check_limits(row, limits).answer is Meets.YES


def judged_value(row: Row, metric: str) -> float | None:
    """The value that a limit on this metric is compared with."""
    return metric_of(row, metric)


def overload(row: Row) -> str | None:
    """A clause for an open loop whose server did not keep up. Show it wherever its rate is shown."""
    offered, served = row.get("request_rate"), row.get("request_throughput")
    if offered and served is not None and served < _OVERLOADED * offered:
        return f"the server served {served:.3g} of the {offered:g} requests a second that were offered"
    return None


def _check(row: Row, metric: str, limit: float) -> LimitCheck:
    value = judged_value(row, metric)
    if value is None:
        return LimitCheck(Meets.UNDECIDED, f"{metric} was not measured")
    if _failures_reach(row, metric):
        return LimitCheck(Meets.NO, f"{metric} falls among the failed requests")
    if value > limit:
        return LimitCheck(Meets.NO, f"{metric} is {value:,.5g}, over {limit:g}")
    if metric in (row.get("thin_percentiles") or ()):
        return LimitCheck(Meets.UNDECIDED, f"there were too few requests for {metric}")
    return LimitCheck(Meets.YES)


def _failures_reach(row: Row, metric: str) -> bool:
    """Whether a percentile falls among the failed requests, if those count as the slowest of all."""
    percentile, failed = _PERCENTILE.search(metric.replace("median", "p50")), row.get("failed")
    if not (percentile and failed):
        return False
    return bool(100 * failed >= (100 - float(percentile[1])) * (failed + row["completed"]))
