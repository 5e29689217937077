"""The metrics by which points are compared, looked up by name."""

import math
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from sweep.columns import PointRow, metrics
from sweep.columns.column import columns_of
from sweep.status import Status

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


def within_limits(row: Mapping[str, Any], limits: Iterable[tuple[str, float]]) -> bool:
    """Whether a point succeeded with every named metric at or below its limit."""
    return row["status"] == Status.OK and all(
        row.get(name) is not None and row[name] <= limit for name, limit in limits
    )
