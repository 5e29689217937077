"""The metrics by which points are compared, and whether a point's metrics meet the user's limits."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from sweep.columns import PointRow, metrics
from sweep.columns.column import columns_of
from sweep.status import Fault, Status

STATISTICS = tuple(metrics.STATISTICS)
THROUGHPUTS = ("input_throughput", "output_throughput", "total_token_throughput")
METRIC_NAMES = tuple(columns_of(metrics.Metrics))
_COLUMNS = columns_of(PointRow)
_PERCENTILE = re.compile(r"p([\d.]+)_\w+_ms$")


def metric_of(row: Mapping[str, Any], name: str) -> float | None:
    """A row's value for a metric, or None if it was not measured or is not finite."""
    number: float | None = row.get(name)
    return number if number is not None and math.isfinite(number) else None


@cache
def title_of(name: str) -> str:
    """What reports and the terminal call a metric, with its unit: "Median TTFT, ms"."""
    column = _COLUMNS[name]
    title = column.title.format(unit=column.unit)
    return title.capitalize() if title == column.unit else title


def higher_is_better(name: str) -> bool:
    return _COLUMNS[name].better == "higher"


def fault_of(row: Mapping[str, Any]) -> Fault | None:
    """Whose fault it is that a row failed, or that its metrics are not the server's own."""
    return Status(row["status"]).fault or (Fault.CLIENT if row.get("client_saturated") else None)


def within_limits(row: Mapping[str, Any], limits: Iterable[tuple[str, float]]) -> bool:
    """Whether a point succeeded with every named metric at or below its limit."""
    return row["status"] == Status.OK and all(
        row.get(name) is not None and row[name] <= limit and not failures_reach(row, name)
        for name, limit in limits
    )


def is_undecided(row: Mapping[str, Any], limits: Iterable[tuple[str, float]]) -> bool:
    """Whether a point missed its limits by a fault that is not the server's, which may yet meet them."""
    return fault_of(row) in (Fault.CLIENT, Fault.INFRASTRUCTURE) and not within_limits(row, limits)


def failures_reach(row: Mapping[str, Any], metric: str) -> bool:
    """Whether a percentile falls among the failed requests, if those count as the slowest of all."""
    percentile, failed = _PERCENTILE.search(metric.replace("median", "p50")), row.get("failed")
    if not (percentile and failed):
        return False
    return bool(100 * failed >= (100 - float(percentile[1])) * (failed + row["completed"]))


def thin_percentiles(samples: Mapping[str, int]) -> list[str]:
    """The percentiles above which not even one sample is expected. They only echo the largest sample."""
    return [
        f"{statistic}_{latency}_ms"
        for latency, count in samples.items()
        for statistic in STATISTICS
        if 0 < count * share_above(statistic) < 1
    ]


def share_above(statistic: str) -> float:
    """The share of samples that lie above a percentile: 0.01 for "p99". It is 0 for "mean" and "std"."""
    rank = statistic.replace("median", "p50")
    return round(1 - float(rank[1:]) / 100, 9) if rank.startswith("p") else 0
