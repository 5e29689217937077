"""The columns that reports show: their titles, their better direction and how numbers are written."""

import re
from collections.abc import Iterable, Sequence

from sweep.report.rows import distinct, value
from sweep.store.files import Row

NOT_MEASURED = "\N{EN DASH}"

HEADLINE = {
    "output_throughput": "Output tok/s",
    "output_throughput_per_gpu": "Output tok/s/GPU",
    "output_throughput_per_user": "Tok/s/user",
    "p90_e2e_throughput_per_user": "p90 end-to-end tok/s/user",
    "median_ttft_ms": "Median TTFT, ms",
    "p99_ttft_ms": "p99 TTFT, ms",
    "median_tpot_ms": "Median TPOT, ms",
    "acceptance_length": "Acceptance length",
    "energy_per_output_token_j": "J/output token",
}
_LATENCY = re.compile(r"(mean|median|std|p[\d.]+)_(ttft|tpot|itl|e2el)_ms")
_BETTER_WHEN_HIGHER = re.compile("throughput|goodput|acceptance|cache_hit|completed")


def title_of(column: str) -> str:
    if latency := _LATENCY.fullmatch(column):
        statistic = latency[1].capitalize() if latency[1].isalpha() else latency[1]
        return f"{statistic} {latency[2].upper()}, ms"
    return HEADLINE.get(column, column)


def higher_is_better(column: str) -> bool:
    return bool(_BETTER_WHEN_HIGHER.search(column))


def measured(columns: Iterable[str], rows: Sequence[Row]) -> list[str]:
    """The columns that some row has a value for."""
    return [column for column in distinct(columns) if any(value(row, column) is not None for row in rows)]


def or_whole_server(column: str, rows: Sequence[Row]) -> str:
    """A CPU or an endpoint has no figure for each GPU: the whole server's stands in."""
    return column if measured([column], rows) else column.removesuffix("_per_gpu")


def figure(number: float | None) -> str:
    """Three significant digits or more, and no exponent."""
    if number is None:
        return NOT_MEASURED
    size = abs(number)
    decimals = 0 if size >= 1000 or size == 0 else 1 if size >= 100 else 2 if size >= 1 else 4
    return f"{number:,.{decimals}f}"


def percent(change: float | None) -> str:
    if change is None:
        return NOT_MEASURED
    return f"{change:+,.1%}" if abs(change) >= 0.1 else f"{change:+.2%}"
