"""The grid, which measures every point of the plan, and the search for the highest concurrency on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil, sqrt
from typing import Any, NamedTuple

from sweep.analysis.limits import looks_within
from sweep.analysis.symptoms import Answers
from sweep.columns.bisection import BisectionOutcome
from sweep.columns.tuning import TuningOutcome
from sweep.config.run import Config
from sweep.core.errors import Fault, Status
from sweep.model import PlannedEval, Point, Search, Server, Work
from sweep.plan.plan import Plan

Rows = Mapping[str, Mapping[str, Any]]  # the finished rows, by the id of their point or eval
MAX_STEPS = 12
_CLOSE_ENOUGH = 1.02


class ServerKey(NamedTuple):
    recipe_id: str
    repeat: int


@dataclass(frozen=True)
class Circumstances:
    """What the rows cannot tell a strategy that chooses its servers as it goes."""

    gpus: int = 1  # how many there are to keep busy; a node without any counts as one
    placed: frozenset[ServerKey] = frozenset()  # the servers that this run has given GPUs
    saved: frozenset[ServerKey] = frozenset()  # those with rows from earlier runs, until they are taken up
    saved_arms: frozenset[str] = frozenset()  # the arms of those rows
    answers: Answers = lambda row: ()  # reads those of a finished eval


@dataclass(frozen=True)
class GridStrategy:
    """A strategy names all that it wants, given the rows so far. Whatever has no row yet is left to do.

    It is asked again after every row, and it keeps no state. So a resumed run, which is given the saved
    rows one by one, arrives at the same place as the run that was stopped.
    """

    plan: Plan
    circumstances: Circumstances = field(default_factory=Circumstances)

    def works(self, rows: Rows) -> Sequence[Work]:
        """The servers to boot."""
        return self.plan.works

    def points(self, work: Work, rows: Rows) -> Sequence[Point]:
        """The points to measure on one of those servers, in order, including those that are done."""
        return work.points

    def evals(self, work: Work, rows: Rows) -> Sequence[PlannedEval]:
        """The evals that follow those points, including those that are done."""
        return work.evals

    def turns(self, works: Sequence[Work]) -> list[list[Work]] | None:
        """Which servers take turns on the same GPUs, and in what order. None leaves that to their arms."""
        return None

    def bisection(self, rows: Rows) -> BisectionOutcome | None:
        """What the strategy has concluded, if it looks for a first bad commit or image."""
        return None

    def outcome(self, rows: Rows) -> TuningOutcome | None:
        """What the strategy has concluded, if it looks for a winner."""
        return None


def width_of(server: Server, config: Config) -> int:
    """How many GPUs a server keeps from others."""
    share = max(server.gpus_per_node, 1) if config.exclusive else 1
    return ceil((server.gpus or 1) / share) * share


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
