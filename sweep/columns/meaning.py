"""The metrics by which points are compared."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

from sweep.columns import PointRow, metrics
from sweep.columns.column import columns_of

STATISTICS = tuple(metrics.STATISTICS)
THROUGHPUTS = ("input_throughput", "output_throughput", "total_token_throughput")
METRIC_NAMES = tuple(columns_of(metrics.Metrics))
_COLUMNS = columns_of(PointRow)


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
