"""Splits a series whose points do not belong on one curve."""

from collections import Counter, defaultdict
from dataclasses import replace

from sweep.model.ids import digest
from sweep.model.load import Load
from sweep.plan.evals import PendingPoint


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
