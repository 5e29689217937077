"""Which metrics a report shows, and how it writes numbers."""

import re
from collections.abc import Iterable, Sequence

from sweep.analysis.rows import distinct, metric_values
from sweep.columns import PointRow

NOT_MEASURED = "\N{EN DASH}"
THIN_NOTE = "A value marked * rests on too few requests for that percentile."
_PERCENTILE = re.compile(r"p([\d.]+)_(?!itl)")  # a request has many inter-token latencies

HEADLINE = (
    "output_throughput",
    "output_throughput_per_gpu",
    "output_throughput_per_user",
    "p90_e2e_throughput_per_user",
    "median_ttft_ms",
    "p99_ttft_ms",
    "median_tpot_ms",
    "acceptance_length",
    "energy_per_output_token_j",
)


def measured(metrics: Iterable[str], rows: Sequence[PointRow]) -> list[str]:
    """The metrics that at least one row has a value for."""
    return [metric for metric in distinct(metrics) if metric_values(rows, metric)]


def or_whole_server(metric: str, rows: Sequence[PointRow]) -> str:
    """A CPU or an endpoint has no throughput per GPU, so the whole server's takes its place."""
    return metric if metric_values(rows, metric) else metric.removesuffix("_per_gpu")


def rounded(number: float | None) -> str:
    """Three significant digits or more, and no exponent."""
    if number is None:
        return NOT_MEASURED
    size = abs(number)
    decimals = 0 if size >= 1000 or size == 0 else 1 if size >= 100 else 2 if size >= 1 else 4
    return f"{number:,.{decimals}f}"


def any_thin(rows: Iterable[PointRow], *metrics: str) -> bool:
    return any(_is_thin(row, metric) for row in rows for metric in metrics)


def _is_thin(row: PointRow, metric: str) -> bool:
    """A row that does not list its thin percentiles, as in the first release, is judged by its requests."""
    if row["thin_percentiles"] is not None:
        return metric in row["thin_percentiles"]
    percentile, requests = _PERCENTILE.match(metric), row["completed"]
    return bool(percentile and requests and round(requests * (100 - float(percentile[1])), 6) < 100)


def shown(number: float | None, rows: Iterable[PointRow], metric: str) -> str:
    """The rows' average of a metric, with a mark if it is a percentile that they cannot support."""
    return rounded(number) + ("*" if number is not None and any_thin(rows, metric) else "")


def percent(change: float | None) -> str:
    if change is None:
        return NOT_MEASURED
    return f"{change:+,.1%}" if abs(change) >= 0.1 else f"{change:+.2%}"
