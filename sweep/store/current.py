"""Which of all the rows ever saved belong in the current tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from sweep.plan.values import Check, Point
from sweep.store.files import Row

Place = tuple[str, int, str]  # a cell or a series, a repeat, an arm


def newest_in_each_place(rows: Iterable[Row], taken: Iterable[Place] = ()) -> list[Row]:
    """A row is superseded by a later one at the same place in the grid. Oldest first."""
    seen: set[object] = set(taken)
    newest = []
    for row in reversed(list(rows)):
        names = (row["cell_id"], row.get("series_id"))
        places = [(name, row["repeat"], arm) for name in names for arm in row["arms"]]
        identity = row.get("point_id") or row["check_id"]
        if identity not in seen and seen.isdisjoint(places):
            seen.update([identity, *places[: len(row["arms"])]])
            newest.append(row)
    return newest[::-1]


def current_rows(
    planned: Sequence[Point | Check], done: Mapping[str, Row], stored: Iterable[Row], simulated: bool
) -> list[Row]:
    """The plan's own rows, after those of earlier runs at places that the plan does not reach."""
    own = [done[item.id] for item in planned if item.id in done]
    ids = {item.id for item in planned}
    others = (
        row
        for row in stored
        if row["simulated"] == simulated and (row.get("point_id") or row["check_id"]) not in ids
    )
    return [*newest_in_each_place(others, (place for item in planned for place in _places(item))), *own]


def with_checks_passed(points: Iterable[Row], evals: Iterable[Row]) -> list[Row]:
    statuses = defaultdict(set)
    for row in evals:
        statuses[row["vouches_for"]].add(row["status"])
    # A check that could not be run vouches for nothing, and condemns nothing.
    passed = {
        recipe: False if "check_failed" in seen else seen == {"ok"} or None
        for recipe, seen in statuses.items()
    }
    return [row | {"checks_passed": passed.get(row["recipe_id"])} for row in points]


def _places(item: Point | Check) -> Iterator[Place]:
    """A search takes its whole series: probes of an older recipe would spoil its answer."""
    name = item.series_id if isinstance(item, Point) and item.search else item.cell_id
    return ((name, item.server.repeat, arm) for arm in item.arms)
