"""Chooses which of all the saved rows go into the current tables. The others are superseded."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from sweep.core.status import Status
from sweep.model import PlannedEval, Point
from sweep.store.files import Row
from sweep.store.newest import Place, newest_in_each_place


def current_rows(
    planned: Sequence[Point | PlannedEval], done: Mapping[str, Row], stored: Iterable[Row], simulated: bool
) -> list[Row]:
    """The rows of earlier runs that this plan does not replace, followed by the plan's own rows."""
    own = [done[item.id] for item in planned if item.id in done]
    ids = {item.id for item in planned}
    others = [
        row
        for row in stored
        if row["simulated"] == simulated and (row.get("point_id") or row["check_id"]) not in ids
    ]
    others = _without_earlier_starts(others, done.values())
    if not others:
        return own
    places = (place for item in planned for place in places_of(item))
    return [*newest_in_each_place(others, places, (done.get(i.id) or i.columns() for i in planned)), *own]


def _without_earlier_starts(rows: list[Row], own: Iterable[Row]) -> list[Row]:
    """An endpoint that is known to have restarted is another server, and nothing that it did before holds."""
    starts = {row["recipe_id"]: start for row in own if (start := _known_start(row))}
    return [row for row in rows if starts.get(row["recipe_id"]) in (None, row.get("endpoint_id"))]


def _known_start(row: Row) -> str | None:
    return None if row.get("endpoint_id") == row.get("boot_id") else row.get("endpoint_id")


def vouched_for(row: Row) -> set[str]:
    """The `recipe_id` of each server that an eval passes or fails."""
    return {row["vouches_for"], *(row.get("also_vouches_for") or ())}


def with_checks_passed(points: Iterable[Row], evals: Iterable[Row]) -> list[Row]:
    statuses = defaultdict(set)
    for row in evals:
        for recipe in vouched_for(row):
            statuses[recipe, row.get("endpoint_id")].add(row["status"])
    # An eval that could not be run neither passes nor fails its server, so the result is None.
    passed = {
        recipe: False if Status.CHECK_FAILED in seen else seen == {Status.OK} or None
        for recipe, seen in statuses.items()
    }
    return [row | {"checks_passed": passed.get((row["recipe_id"], row.get("endpoint_id")))} for row in points]


def places_of(item: Point | PlannedEval) -> Iterator[Place]:
    """The places that an item fills. A search fills its whole series, so no older step can remain."""
    name = item.series_id if isinstance(item, Point) and item.search else item.cell_id
    return ((name, item.server.repeat, arm) for arm in item.arms)
