"""Finds the highest concurrency that meets latency limits, on one boot."""

from collections.abc import Mapping, Sequence
from math import sqrt
from typing import Any

from sweep.analysis.limits import looks_within
from sweep.core.errors import Fault, Status
from sweep.model import Point, Search, Work
from sweep.strategy.grid import GridStrategy, Rows

MAX_STEPS = 12
_CLOSE_ENOUGH = 1.02


class LatencySearch(GridStrategy):
    def points(self, work: Work, rows: Rows) -> Sequence[Point]:
        return [step for point in work.points for step in _steps(point, rows)]


def next_concurrency(search: Search, passed: Mapping[int, bool]) -> int | None:
    """The next concurrency to try, or None at the end. `passed` says which of those tried met the limits."""
    if len(passed) >= MAX_STEPS:
        return None
    good = max((level for level, ok in passed.items() if ok), default=None)
    bad = min((level for level, ok in passed.items() if not ok and level > (good or 0)), default=None)
    low, high = good or search.lowest, bad or search.highest
    # Halving on a log scale keeps the error relative, and tries the costly top of the range last.
    if high > low + 1 and high > low * _CLOSE_ENOUGH:
        return min(max(round(sqrt(low * high)), low + 1), high - 1)
    return next((end for end in (low, high) if end not in passed), None)


def outcomes(point: Point, rows: Rows) -> dict[int, bool]:
    """Whether each concurrency that a search has tried so far met the limits."""
    passed: dict[int, bool] = {}
    while point.search and (level := next_concurrency(point.search, passed)):
        if (row := rows.get(point.at_concurrency(level).id)) is None:
            break
        passed[level] = looks_within(row, dict(point.search.limits))
        if _ends_search(row):
            break
    return passed


def _ends_search(row: Mapping[str, Any]) -> bool:
    """A point that never began, or failed by no fault of the server, does not say which way to go on."""
    status = Status(row["status"])
    return not row.get("started_at") or (status is not Status.OK and status.fault is not Fault.RECIPE)


def _steps(point: Point, rows: Rows) -> list[Point]:
    """The steps that a search has made, and then its next."""
    assert point.search
    passed = outcomes(point, rows)
    made = [point.at_concurrency(level) for level in sorted(passed)]
    goes_on = not any(_ends_search(rows[step.id]) for step in made)
    level = next_concurrency(point.search, passed) if goes_on else None
    return [*made, point.at_concurrency(level)] if level else made
