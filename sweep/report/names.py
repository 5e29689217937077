"""Short names for servers, workloads and loads. They leave out what the whole run has in common."""

from collections.abc import Callable, Iterable, Sequence

from sweep.report.rows import distinct, grouped, load_level
from sweep.store.files import Row


def joined(*parts: str | None) -> str:
    return " · ".join(part for part in parts if part)


def layout_name(row: Row) -> str | None:
    if row["tp"] is None:
        return None
    experts = f"+EP{row['ep']}" if (row["ep"] or 1) > 1 else ""
    return f"TP{row['tp']}{experts}{'+DPA' if row['dp_attention'] else ''}"


def workload_name(row: Row) -> str:
    lengths = f"{row['isl']}/{row['osl']}" if row["isl"] and row["osl"] else None
    return " ".join(distinct([row["workload"], lengths]))


def load_name(row: Row) -> str:
    users = row["concurrency"] and f"c={row['concurrency']}"
    rate = row["request_rate"] and f"{row['request_rate']:g} req/s"
    return joined(rate, users) or "trace clock"


def arm_name(row: Row) -> str:
    return " = ".join(row["arms"])


def _speculation(row: Row) -> str | None:
    if row["fixed_acceptance_length"]:
        return f"speculative, fixed at {row['fixed_acceptance_length']:g}"
    return "speculative" if row["speculative"] else None


_FACETS: dict[str, Callable[[Row], str | None]] = {
    "model": lambda row: row["model"],
    "precision": lambda row: row["precision"],
    "engine": lambda row: row["engine"],
    "card": lambda row: row["hardware"],
    "layout": layout_name,
    "speculation": _speculation,
}


def _values(facet: Callable[[Row], str | None], rows: Iterable[Row]) -> str:
    return " / ".join(distinct(map(facet, rows)))


class Names:
    """Each method takes the rows of one place in the grid, and shows both values where its arms differ."""

    def __init__(self, points: Sequence[Row], evals: Sequence[Row] = ()) -> None:
        rows = [*points, *evals]
        self._varying = {name for name, facet in _FACETS.items() if len(set(map(facet, rows))) > 1}
        common = joined(*(_values(f, rows) for name, f in _FACETS.items() if name not in self._varying))
        self.in_common = common and f"Throughout: {common}."
        # A checkpoint's name is long, and often says no more than its precision.
        if len({(row["model"], row["precision"]) for row in rows}) == len({row["precision"] for row in rows}):
            self._varying.discard("model")
        self._several_workloads = len(set(map(workload_name, points))) > 1
        self._variants: dict[str, str] = {}
        self._tell_lookalikes_apart(points)

    def server(self, rows: Sequence[Row], *, card: bool = True) -> str:
        shown = (self._varying | {"layout"}) - (set() if card else {"card"})
        if not all(map(_speculation, rows)):  # or the name would claim it for an arm without it
            shown.discard("speculation")
        name = joined(*(_values(facet, rows) for name, facet in _FACETS.items() if name in shown))
        return joined(name or rows[0]["model"], self._variants.get(rows[0].get("series_id", "")))

    def series(self, rows: Sequence[Row]) -> str:
        return joined(self.server(rows), workload_name(rows[0]) if self._several_workloads else None)

    def point(self, rows: Sequence[Row]) -> str:
        return joined(self.series(rows), load_name(rows[0]))

    def _tell_lookalikes_apart(self, points: Sequence[Row]) -> None:
        """Series that differ only in their flags or their load would otherwise share a name."""
        series = grouped(points, lambda row: row["series_id"])
        for alike in grouped(series, lambda series_id: self.series(series[series_id])).values():
            loads = [load for series_id in alike for load in set(map(load_level, series[series_id]))]
            if len(set(loads)) < len(loads):
                labels = distinct(series[series_id][0]["grid_row"] for series_id in alike)
                if len(labels) < len(alike):
                    labels = [f"variant {n}" for n in range(1, len(alike) + 1)]
                self._variants |= dict(zip(alike, labels, strict=True))
