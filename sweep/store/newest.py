"""Finds the newest saved row at each place in the grid."""

from collections.abc import Iterable

from sweep.store.files import Row

Place = tuple[str, int, str]  # a cell or a series, a repeat, an arm


class _Setups:
    """Keeps a curve, and the repeats of a point, from mixing two recipes, engine builds, endpoints or loads.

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
            claims[curve, "endpoint"] = row.get("endpoint_id")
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
