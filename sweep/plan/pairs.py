"""What `repeats=auto` needs of a plan: the pairs of servers whose points are compared."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from sweep.analysis.rows import grouped
from sweep.config.run import Config
from sweep.core.errors import UsageError
from sweep.model import PlannedEval, Point, Work

Planned = TypeVar("Planned", Point, PlannedEval)


@dataclass(frozen=True)
class Pair:
    """A baseline's server and a candidate's, each by its `recipe_id`, and the cells that both measure."""

    baseline: str
    candidate: str
    cells: frozenset[str]

    @property
    def recipes(self) -> tuple[str, str]:
        return self.baseline, self.candidate


def pairs_of(works: Sequence[Work], arms: Sequence[str]) -> list[Pair]:
    cells = defaultdict(set)
    for baseline, candidate in _rivals(_first_points(works), arms):
        cells[baseline.server.recipe_id, candidate.server.recipe_id].add(baseline.cell_id)
    return [Pair(*recipes, frozenset(shared)) for recipes, shared in cells.items()]


def most_comparisons(works: Sequence[Work], arms: Sequence[str], metrics: Sequence[str]) -> int:
    """How many comparisons the report corrects for, if every point succeeds and every eval's score moves."""
    points = list(_rivals(_first_points(works), arms))
    evals = list(_rivals([each for work in works for each in work.evals], arms))
    return len(points) * len(set(metrics)) + len(evals)


def require_pairs(config: Config, works: Sequence[Work], arms: Sequence[str]) -> None:
    problems = {
        "boots servers, and with url= the server is already running.": config.url,
        "cannot be used with tune.boots, which chooses its own repeats.": config.tune.boots,
        "cannot be used with search=true, as two searches measure different loads.": config.search,
        "judges speed, so it cannot be used with checks_only=true.": config.checks_only,
        "needs two arms with different servers, such as +arms.NAME.args.FLAG=VALUE gives.": (
            not pairs_of(works, arms)
        ),
    }
    if problem := next((text for text, holds in problems.items() if holds), None):
        raise UsageError(f"repeats=auto {problem} Give repeats a number.")


def _first_points(works: Sequence[Work]) -> list[Point]:
    return [point for work in works if not work.server.repeat for point in work.points]


def _rivals(planned: Sequence[Planned], arms: Sequence[str]) -> Iterator[tuple[Planned, Planned]]:
    """The baseline's point or eval and a candidate's, for each cell and each arm whose server differs."""
    for cell in grouped(planned, lambda each: each.cell_id).values():
        by_arm = {arm: each for each in cell for arm in each.arms}
        if baseline := by_arm.get(arms[0]):
            yield from ((baseline, each) for each in by_arm.values() if each is not baseline)
