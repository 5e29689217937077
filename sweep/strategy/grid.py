"""The plainest strategy, on which the others build: it measures every point of the plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sweep.plan.plan import Plan
from sweep.plan.values import Point, Work

Rows = Mapping[str, Mapping[str, Any]]  # the finished rows, by the id of their point or eval


@dataclass(frozen=True)
class GridStrategy:
    """A strategy names all that it wants, given the rows so far. Whatever has no row yet is left to do.

    It is asked again after every row, and it keeps no state. So a resumed run, which is given the saved
    rows one by one, arrives at the same place as the run that was stopped.
    """

    plan: Plan

    def works(self, rows: Rows) -> Sequence[Work]:
        """The servers to boot."""
        return self.plan.works

    def points(self, work: Work, rows: Rows) -> Sequence[Point]:
        """The points to measure on one of those servers, in order, including those that are done."""
        return work.points
