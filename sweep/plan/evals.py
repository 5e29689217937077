"""Decides which evals run on which servers, and at what concurrency."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from sweep.evals import Eval
from sweep.model.eval import PlannedEval
from sweep.model.ids import digest
from sweep.model.point import Point
from sweep.model.server import Server
from sweep.plan.cells import Cell

_OPEN_LOOP_CONCURRENCY = 32


@dataclass
class PendingPoint:
    """A point while the plan is being put together.

    `eval_server` is the point's own server, but without any fixed acceptance length. `refusal` says why the
    point cannot work. It becomes an error only if the `only` filter keeps the point.
    """

    point: Point
    cell: Cell
    eval_server: Server
    refusal: str | None

    @property
    def concurrency(self) -> int:
        return self.point.load.concurrency or _OPEN_LOOP_CONCURRENCY


def attach_evals(grid: list[PendingPoint], evals: Iterable[Eval]) -> None:
    """Adds each eval to the points that it follows. Only the first repeat gets evals."""
    first_repeat = [each for each in grid if each.point.server.repeat == 0]
    for settings in evals:
        applies = [each for each in first_repeat if settings.when.holds(each.cell.facts)]
        choose = _busiest_of_each_server if settings.at == "each_server" else _highest_and_median
        for each in choose([each for each in applies if each.concurrency >= settings.min_concurrency]):
            planned = settings.planned(each.concurrency, each.cell.model.floors)
            if each.point.server.simulated:
                planned = planned.rehearsed()
            each.point = replace(each.point, evals=(*each.point.evals, planned))


def evals_to_run(grid: list[PendingPoint], kept: list[Point], evals: Iterable[Eval]) -> list[PlannedEval]:
    """The evals of the points that a filter kept. An `each_server` eval stays as long as its server does."""
    kept_ids = {point.id for point in kept} | {point.server.id for point in kept}
    per_server = {settings.name for settings in evals if settings.at == "each_server"}
    distinct: dict[str, PlannedEval] = {}
    for each in grid:
        point = each.point
        for evaluation in point.evals:
            if (point.server.id if evaluation.name in per_server else point.id) in kept_ids:
                cell_id = digest(point.cell_id, evaluation.name)
                planned = PlannedEval(
                    each.eval_server, evaluation, point.server.recipe_id, cell_id, point.arms
                )
                distinct[planned.id] = _shared(distinct.get(planned.id, planned), planned)
    return list(distinct.values())


def _shared(first: PlannedEval, other: PlannedEval) -> PlannedEval:
    """One eval that stands for both."""
    if other.vouches_for in (first.vouches_for, *first.also_vouches_for):
        return first
    arms = dict.fromkeys((*first.arms, *other.arms)) if other.cell_id == first.cell_id else first.arms
    return replace(first, arms=tuple(arms), also_vouches_for=(*first.also_vouches_for, other.vouches_for))


def _busiest_of_each_server(grid: list[PendingPoint]) -> Iterable[PendingPoint]:
    return {each.point.server.id: each for each in sorted(grid, key=lambda each: each.concurrency)}.values()


def _highest_and_median(grid: list[PendingPoint]) -> Iterator[PendingPoint]:
    """InferenceX's rule: the points at the highest concurrency and at the (upper) median one.

    It is applied separately to each model, engine and GPU type, with and without DP attention.
    """
    groups = defaultdict(list)
    for each in grid:
        facts = each.cell.facts
        groups[facts["model"], facts["engine"], facts["hardware"], facts["dp_attention"]].append(each)
    for group in groups.values():
        levels = sorted({each.concurrency for each in group})
        yield from (each for each in group if each.concurrency in (levels[-1], levels[len(levels) // 2]))
