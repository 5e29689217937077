"""The passes over all planned points: they are split into series, given evals, and narrowed by `only`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from sweep.config.library import spelt
from sweep.config.run import ENDPOINT
from sweep.core.errors import UsageError, suggest
from sweep.engines.base import as_word
from sweep.evals import Eval, Unsupported
from sweep.model.ids import digest
from sweep.model.load import Load
from sweep.model.point import PlannedEval, Point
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
            each.point = replace(each.point, evals=(*each.point.evals, planned))


def evals_to_run(grid: list[PendingPoint], kept: list[Point], evals: Iterable[Eval]) -> list[PlannedEval]:
    """The evals of the points that a filter kept. An `each_server` eval stays as long as its server does."""
    kept_ids = {point.id for point in kept} | {point.server.id for point in kept}
    by_name = {settings.name: settings for settings in evals}
    per_server = {name for name, settings in by_name.items() if settings.at == "each_server"}
    distinct: dict[str, PlannedEval] = {}
    for each in grid:
        point = each.point
        for evaluation in point.evals:
            if (point.server.id if evaluation.name in per_server else point.id) in kept_ids:
                _check_server(by_name[evaluation.name], each)
                cell_id = digest(point.cell_id, evaluation.name)
                planned = PlannedEval(
                    each.eval_server, evaluation, point.server.recipe_id, cell_id, point.arms
                )
                distinct[planned.id] = _shared(distinct.get(planned.id, planned), planned)
    return list(distinct.values())


def _check_server(settings: Eval, each: PendingPoint) -> None:
    if each.cell.model.name == ENDPOINT:  # its flags are not known, in a rehearsal either
        return
    server = each.eval_server
    try:
        settings.check_server(server)
    except Unsupported as lack:
        raise UsageError(f"eval.{settings.name} cannot run on {server.model}. {lack}") from None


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


def separate_series(grid: list[PendingPoint]) -> None:
    """Rows with the same layout and workload normally form one series."""
    _separate_rows_that_collide(grid)
    _separate_kinds_of_load(grid)


def _separate_rows_that_collide(grid: list[PendingPoint]) -> None:
    """If two rows give different points at the same concurrency, each row becomes a series of its own."""
    points = [each.point for each in grid]
    places = Counter((point.cell_id, point.server.repeat, arm) for point in points for arm in point.arms)
    crowded = {cell_id for (cell_id, _, _), count in places.items() if count > 1}
    colliding = {point.series_id for point in points if point.cell_id in crowded}
    for each in grid:
        if each.point.series_id in colliding:
            series_id = digest(each.point.series_id, each.point.grid_row, each.cell.isl, each.cell.osl)
            each.point = replace(each.point, series_id=series_id)


def _separate_kinds_of_load(grid: list[PendingPoint]) -> None:
    """Open loops part from closed ones, and steady points from counted ones. The plainest keep the id."""
    kinds = defaultdict(set)
    for each in grid:
        kinds[each.point.series_id].add(_kind(each.point.load))
    for each in grid:
        series_id, kind = each.point.series_id, _kind(each.point.load)
        if kind != min(kinds[series_id]):
            each.point = replace(each.point, series_id=digest(series_id, kind))


def _kind(load: Load) -> tuple[bool, str]:
    return load.is_open_loop, load.settings.measure


def filtered(grid: list[PendingPoint], only: dict[str, tuple[Any, ...]]) -> list[PendingPoint]:
    for name, wanted in only.items():
        if name not in (columns := _filter_columns(grid[0])):
            raise UsageError(f"only.{name}: a point has no such column. {suggest(name, columns)}")
        values = [_words(_filter_columns(each)[name]) for each in grid]
        known = set().union(*values)
        words = {spelt(word, known) for word in _words(list(wanted))}
        grid = [each for each, value in zip(grid, values, strict=True) if value & words or _lacks(each, name)]
        if not known & words:
            found = ", ".join(sorted(known)[:12])
            raise UsageError(f"only.{name}={','.join(sorted(words))} matches no point. Choose from: {found}.")
    return grid


def _lacks(pending: PendingPoint, name: str) -> bool:
    """Choosing a value of an axis leaves in the servers that it does not apply to, such as a baseline."""
    return name.startswith("axes.") and name.removeprefix("axes.") not in dict(pending.point.axes)


def _filter_columns(pending: PendingPoint) -> dict[str, Any]:
    columns = pending.point.columns()
    del columns["axes"]
    axes = {f"axes.{name}": value for name, value in pending.cell.combination.shown}
    return columns | axes | {"arm": columns["arms"]}


def _words(value: Any) -> set[str]:
    items = value if isinstance(value, list) else [value]
    return {as_word(item).removesuffix(".0") for item in items}
