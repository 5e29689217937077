"""Finds the highest concurrency that meets latency limits."""

from collections.abc import Mapping
from math import sqrt

from sweep.plan.values.point import Search

MOST_PROBES = 12
_CLOSE_ENOUGH = 1.02


def next_probe(search: Search, passed: Mapping[int, bool]) -> int | None:
    """The next concurrency to measure, or None when the search is over.

    `passed` says whether each concurrency so far met the limits. Nothing else is needed, so a search can
    resume from its stored rows. The range is halved on a log scale, which keeps the error relative and leaves
    the costly top of the range until last.
    """
    if len(passed) >= MOST_PROBES:
        return None
    good = max((level for level, ok in passed.items() if ok), default=None)
    bad = min((level for level, ok in passed.items() if not ok and level > (good or 0)), default=None)
    low, high = good or search.lowest, bad or search.highest
    if high > low + 1 and high > low * _CLOSE_ENOUGH:
        return min(max(round(sqrt(low * high)), low + 1), high - 1)
    return next((end for end in (low, high) if end not in passed), None)
