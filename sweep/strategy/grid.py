"""The grid, which measures every point of the plan, and is the base of the other strategies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Any, NamedTuple

from sweep.analysis.symptoms import Answers
from sweep.columns.bisection import BisectionOutcome
from sweep.columns.tuning import TuningOutcome
from sweep.config.run import Config
from sweep.model import PlannedEval, Point, Server, Work
from sweep.plan.plan import Plan

Rows = Mapping[str, Mapping[str, Any]]  # the finished rows, by the id of their point or eval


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
