"""How a point's figures are written, and the few words that mark it wherever it is shown."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sweep.analysis.kv_cache import waited_for_cache
from sweep.analysis.limits import check_repeats, judged_value, overload, rate_shortfall
from sweep.analysis.rows import average, distinct, failed, failed_an_eval, mean_of, metric_values
from sweep.analysis.validity import is_spoiled
from sweep.columns import PointRow
from sweep.columns.meaning import metric_of, title_of
from sweep.core.errors import Status
from sweep.report.document import NOT_MEASURED, Alert

THIN_NOTE = "A value marked * rests on too few requests for that percentile."
JUDGED_NOTE = (
    "A judged value is what its limit is compared with. It leaves out the opening burst of requests."
)

HEADLINE = (
    "output_throughput",
    "output_throughput_per_gpu",
    "output_throughput_per_user",
    "p90_e2e_throughput_per_user",
    "request_throughput",
    "median_ttft_ms",
    "p99_ttft_ms",
    "median_tpot_ms",
    "acceptance_length",
    "energy_per_output_token_j",
)
FAILED_EVAL = Alert("failed an eval")
NOT_VALID = Alert("not valid")
OVERLOADED = Alert("overloaded")
QUEUED_FOR_KV = "queued for the KV cache"
SEE_WARNINGS = "see warnings"


def measured(metrics: Iterable[str], rows: Sequence[PointRow]) -> list[str]:
    """The metrics that at least one row has a value for."""
    return [metric for metric in distinct(metrics) if metric_values(rows, metric)]


def rounded(number: float | None) -> str:
    """Three significant digits or more, and no exponent."""
    if number is None:
        return NOT_MEASURED
    size = abs(number)
    decimals = 0 if size >= 1000 or size == 0 else 1 if size >= 100 else 2 if size >= 1 else 4
    return f"{number:,.{decimals}f}"


def as_shown(number: float) -> float:
    """What `rounded` writes, for a chart. Rounding a shortened number again could give another last digit."""
    return float(rounded(number).replace(",", ""))


def any_thin(rows: Iterable[PointRow], *metrics: str) -> bool:
    return any(metric in (row["thin_percentiles"] or ()) for row in rows for metric in metrics)


def shown(number: float | None, rows: Iterable[PointRow], metric: str) -> str:
    """The rows' average of a metric, with a mark if it is a percentile that they cannot support."""
    return rounded(number) + ("*" if number is not None and any_thin(rows, metric) else "")


class Figure(NamedTuple):
    """A column of numbers: a metric as it was measured, or as its limit judges it."""

    metric: str
    is_judged: bool = False

    @property
    def title(self) -> str:
        return f"{title_of(self.metric)}, judged" if self.is_judged else title_of(self.metric)

    def value(self, repeats: Sequence[PointRow]) -> float | None:
        if not self.is_judged:
            return average(repeats, self.metric)
        values = [judged_value(row, self.metric) for row in repeats]
        return mean_of([value for value in values if value is not None])

    def text(self, repeats: Sequence[PointRow]) -> str:
        return shown(self.value(repeats), repeats, self.metric)


def figures(
    metrics: Iterable[str], rows: Sequence[PointRow], limits: Mapping[str, float], *, with_burst: bool = False
) -> list[Figure]:
    """A limited metric is shown as it is judged. `with_burst` also keeps it whole, if the two differ."""
    found = []
    for metric in distinct(metrics):
        differs = metric in limits and any(
            judged_value(row, metric) != metric_of(row, metric) for row in rows
        )
        if differs and with_burst:
            found.append(Figure(metric))
        found.append(Figure(metric, differs))
    return found


def percent(change: float | None) -> str:
    if change is None:
        return NOT_MEASURED
    return f"{change:+,.1%}" if abs(change) >= 0.1 else f"{change:+.2%}"


def share(fraction: float | None) -> str:
    return NOT_MEASURED if fraction is None else f"{fraction:.1%}"


def warned(*points: PointRow) -> bool:
    return any(row["warnings"] for row in points)


def status_label(point: PointRow) -> str:
    """A point's status. In place of `ok`, it says why the point does not count or is not what was asked."""
    if point["status"] != Status.OK:
        return point["status"]
    if is_spoiled(point):
        return NOT_VALID
    if failed_an_eval(point):
        return FAILED_EVAL
    return OVERLOADED if overload(point) else point["status"]


def troubles(repeats: Sequence[PointRow]) -> list[str]:
    """All that a reader must know before trusting the figures of one point."""
    found = distinct(row["status"] for row in failed(repeats))
    if spoiled := sum(map(is_spoiled, repeats)):
        found.append(
            NOT_VALID if spoiled == len(repeats) else Alert(f"{spoiled} of {len(repeats)} not valid")
        )
    if failed_an_eval(*repeats):
        found.append(FAILED_EVAL)
    if clauses := distinct(map(rate_shortfall, repeats)):
        found.append(Alert(clauses[0]))
    if any(map(waited_for_cache, repeats)):
        found.append(QUEUED_FOR_KV)
    if warned(*repeats):
        found.append(SEE_WARNINGS)
    return found


def limits_label(repeats: Sequence[PointRow], limits: Mapping[str, float]) -> str | None:
    """`yes`, `no` or `undecided`, if there are limits."""
    return check_repeats(repeats, limits).answer.name.lower() if limits and repeats else None


def exclusion(point: PointRow) -> str | None:
    """Why a point cannot win, in words that may follow a number."""
    if point["status"] != Status.OK:
        return "failed"
    if is_spoiled(point):
        return NOT_VALID
    return "from a server that failed an eval" if failed_an_eval(point) else None


def tally_of(reasons: Iterable[str | None]) -> str:
    """For example `2 failed, 1 not valid`."""
    return ", ".join(f"{number:,} {reason}" for reason, number in Counter(filter(None, reasons)).items())
