"""Short names for servers, workloads and loads. They leave out what the whole run has in common."""

import re
from collections.abc import Callable, Iterable, Sequence

from sweep.analysis.rows import curve_of, distinct, grouped, load_level, method_of
from sweep.columns import EvalRow, PointRow, ServerRow
from sweep.columns.server import WorkerColumns
from sweep.store.results import RunInfo


def joined(*parts: str | None) -> str:
    return " · ".join(part for part in parts if part)


def layout_name(row: ServerRow) -> str | None:
    """For example `TP8+EP8`, `2xTP4+PP2`, or `3P2D TP2/TP4` with prefill before the slash."""
    workers = row["workers"] or []
    if prefill := sum(worker["role"] == "prefill" for worker in workers):
        return f"{prefill}P{len(workers) - prefill}D {_sizes(workers[0])}/{_sizes(workers[-1])}"
    return None if row["tp"] is None else f"{len(workers)}x" * (len(workers) > 1) + _sizes(row)


def _sizes(worker: ServerRow | WorkerColumns) -> str:
    sizes = {"EP": worker["ep"], "PP": worker["pp"], "DP": worker["dp"]}
    others = [f"{name}{size}" for name, size in sizes.items() if (size or 1) > 1]
    return "+".join([f"TP{worker['tp']}", *others, *["DPA"] * bool(worker["dp_attention"])])


def workload_name(row: PointRow) -> str:
    lengths = f"{row['isl']}/{row['osl']}" if row["isl"] and row["osl"] else None
    method = method_of(row)
    return " ".join(distinct([row["workload"], lengths, method and f"({method})"]))


def load_name(row: PointRow) -> str:
    users = f"c={row['concurrency']}" if row["concurrency"] else None
    rate = f"{row['request_rate']:g} req/s" if row["request_rate"] else None
    return joined(rate, users) or "trace clock"


def arm_name(row: ServerRow) -> str:
    return " = ".join(row["arms"])


def arm_label(row: ServerRow, run: RunInfo) -> str | None:
    """The row's arm, or None if the run has only one."""
    return arm_name(row) if len(run.arms) > 1 else None


def eval_name(row: EvalRow) -> str:
    protocol = row["protocol"] and f"{row['protocol']} protocol"
    return joined(row["eval"], protocol, f"c={row['concurrency']}" if row["concurrency"] else None)


def workload_and_gpu_type(row: PointRow) -> str:
    return joined(workload_name(row), row["hardware"])


def axis_values(row: ServerRow) -> dict[str, str]:
    """An axis's name drops `args.` or `env.`, so `decode.args.block-size` is `decode.block-size`."""
    return {re.sub(r"\b(args|env)\.", "", axis, count=1): text for axis, text in (row["axes"] or {}).items()}


def _axis(name: str) -> Callable[[ServerRow], str | None]:
    return lambda row: None if (text := axis_values(row).get(name)) is None else f"{name}={text}"


def _speculation(row: ServerRow) -> str | None:
    if row["fixed_acceptance_length"]:
        return f"speculative, fixed at {row['fixed_acceptance_length']:g}"
    return "speculative" if row["speculative"] else None


_FACETS: dict[str, Callable[[ServerRow], str | None]] = {
    "model": lambda row: row["model"],
    "precision": lambda row: row["precision"],
    "engine": lambda row: row["engine"],
    "gpu_type": lambda row: row["hardware"],
    "layout": layout_name,
    "router": lambda row: None if row["router"] == "native" else row["router"],
    "speculation": _speculation,
}


def _values(facet: Callable[[ServerRow], str | None], rows: Iterable[ServerRow]) -> str:
    return " / ".join(distinct(map(facet, rows)))


class Names:
    """Each method names the rows of one place in the grid. Where arms differ, it shows both values."""

    def __init__(self, points: Sequence[PointRow], evals: Sequence[ServerRow] = ()) -> None:
        rows = [*points, *evals]
        self.axes = distinct(name for row in rows for name in axis_values(row))
        self._facets = facets = _FACETS | {f"axis {name}": _axis(name) for name in self.axes}
        self._varying = {name for name, facet in facets.items() if len(set(map(facet, rows))) > 1}
        methods = set(map(method_of, points))
        common = joined(
            *(_values(facet, rows) for name, facet in facets.items() if name not in self._varying),
            methods.pop() if len(methods) == 1 else None,
        )
        self.in_common = common and f"Throughout: {common}."
        # A checkpoint's name is long, and often says no more than its precision.
        if len({(row["model"], row["precision"]) for row in rows}) == len({row["precision"] for row in rows}):
            self._varying.discard("model")
        self._several_workloads = len(set(map(workload_name, points))) > 1
        self._variants: dict[object, str] = {}
        self._tell_lookalikes_apart(points)

    def server(self, rows: Sequence[ServerRow], *, gpu_type: bool = True) -> str:
        shown = (self._varying | {"layout"}) - (set() if gpu_type else {"gpu_type"})
        if not all(map(_speculation, rows)):  # or the name would claim it for an arm without it
            shown.discard("speculation")
        name = joined(*(_values(facet, rows) for name, facet in self._facets.items() if name in shown))
        return joined(name or rows[0]["model"], self._variants.get(rows[0].get("series_id")))

    def series(self, rows: Sequence[PointRow]) -> str:
        return joined(self.server(rows), workload_name(rows[0]) if self._several_workloads else None)

    def point(self, rows: Sequence[PointRow]) -> str:
        return joined(self.series(rows), load_name(rows[0]))

    def point_or_eval(self, row: PointRow | EvalRow) -> str:
        return joined(self.server([row]), eval_name(row)) if "eval" in row else self.point([row])

    def _tell_lookalikes_apart(self, points: Sequence[PointRow]) -> None:
        """Adds a label to series that would share a name because only their flags or loads differ."""
        curves = grouped(points, curve_of)
        for alike in grouped(curves, lambda curve: self.series(curves[curve])).values():
            loads = [load for curve in alike for load in set(map(load_level, curves[curve]))]
            if len(set(loads)) < len(loads):
                labels = distinct(curves[curve][0]["grid_row"] for curve in alike)
                if len(labels) < len(alike):
                    labels = [f"variant {n}" for n in range(1, len(alike) + 1)]
                self._variants |= {curve[0]: label for curve, label in zip(alike, labels, strict=True)}
