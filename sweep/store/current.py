"""Chooses which of all the saved rows go into the current tables. The others are superseded."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from sweep.plan.values import PlannedEval, Point
from sweep.status import Status
from sweep.store.files import Row

Place = tuple[str, int, str]  # a cell or a series, a repeat, an arm


class _Setups:
    """Keeps a curve, and the repeats of a point, from mixing two recipes, engine builds or loads.

    The first row that is admitted decides the setup, and a later row with another one is refused.
    """

    def __init__(self) -> None:
        self._decided: dict[object, object] = {}

    def admit(self, row: Row) -> bool:
        claims: dict[object, object] = {}
        for arm in row["arms"]:
            curve = (row.get("series_id") or row["cell_id"], row.get("grid_row"), arm)
            claims[curve, "recipe"] = row.get("recipe_family_id")
            claims[curve, "build"] = row.get("engine_build")
            claims[row["cell_id"], arm] = (row["recipe_id"], row.get("load"))
        known = {key: claim for key, claim in claims.items() if claim is not None}
        if any(self._decided.get(key, claim) != claim for key, claim in known.items()):
            return False
        self._decided |= known
        return True


def newest_in_each_place(
    rows: Iterable[Row], taken: Iterable[Place] = (), planned: Iterable[Row] = ()
) -> list[Row]:
    """The rows that nothing later has replaced, oldest first.

    A row is replaced by a later one at the same place in the grid, or by one that measured its curve
    with another setup.
    """
    seen: set[object] = set(taken)
    setups, newest = _Setups(), []
    for row in planned:
        setups.admit(row)
    for row in reversed(list(rows)):
        names = (row["cell_id"], row.get("series_id"))
        places = [(name, row["repeat"], arm) for name in names for arm in row["arms"]]
        identity = row.get("point_id") or row["check_id"]
        if identity not in seen and seen.isdisjoint(places) and setups.admit(row):
            seen.update([identity, *places[: len(row["arms"])]])
            newest.append(row)
    return newest[::-1]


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
    if not others:
        return own
    places = (place for item in planned for place in _places(item))
    return [*newest_in_each_place(others, places, (done.get(i.id) or i.columns() for i in planned)), *own]


def with_checks_passed(points: Iterable[Row], evals: Iterable[Row]) -> list[Row]:
    statuses = defaultdict(set)
    for row in evals:
        statuses[row["vouches_for"]].add(row["status"])
    # An eval that could not be run neither passes nor fails its server, so the result is None.
    passed = {
        recipe: False if Status.CHECK_FAILED in seen else seen == {Status.OK} or None
        for recipe, seen in statuses.items()
    }
    return [row | {"checks_passed": passed.get(row["recipe_id"])} for row in points]


def _places(item: Point | PlannedEval) -> Iterator[Place]:
    """The places that an item fills. A search fills its whole series, so no older step can remain."""
    name = item.series_id if isinstance(item, Point) and item.search else item.cell_id
    return ((name, item.server.repeat, arm) for arm in item.arms)
