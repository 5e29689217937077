"""The few words that mark a point wherever it is shown: not valid, overloaded, failed an eval."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from sweep.analysis.capacity import check_repeats
from sweep.analysis.limits import overload, rate_shortfall
from sweep.analysis.rows import distinct, failed, failed_an_eval
from sweep.analysis.validity import is_spoiled
from sweep.columns import PointRow
from sweep.core.status import Status
from sweep.report.document import Alert

FAILED_EVAL = Alert("failed an eval")
NOT_VALID = Alert("not valid")
OVERLOADED = Alert("overloaded")
SEE_WARNINGS = "see warnings"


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
