"""For replayed sessions: InferenceX's metrics, and how close the prefix cache came to the ideal."""

from collections.abc import Sequence
from statistics import fmean

from sweep.analysis.frontier import frontier_axes
from sweep.analysis.names import Names, workload_and_gpu_type
from sweep.analysis.rows import (
    average,
    grouped,
    in_grid_order,
    metric_values,
    played_sessions,
    rows_to_show,
    succeeded,
)
from sweep.columns import PointRow
from sweep.columns.meaning import title_of
from sweep.core.words import counted
from sweep.report.document import Alert, Numeric, Record, ReportSection, Table, note_of
from sweep.report.formatting import NOT_MEASURED, rounded
from sweep.report.marks import troubles
from sweep.store.results import Results

_MAX_SHORTFALL = 0.05
_FELL_BEHIND = Alert("far below the ideal")


def hit_rates(rows: Sequence[PointRow]) -> dict[str, float | None]:
    """The means over these rows."""
    rates = {
        "ideal": metric_values(rows, "ideal_cache_hit_rate"),
        "measured": metric_values(rows, "prefix_cache_hit_rate"),
        "on the GPU": metric_values(rows, "gpu_cache_hit_rate"),
        "on the CPU": metric_values(rows, "cpu_cache_hit_rate"),
    }
    return {kind: fmean(values) if values else None for kind, values in rates.items()}


def sessions_section(results: Results, names: Names) -> ReportSection:
    points = [row for row in in_grid_order(succeeded(results.points)) if played_sessions(row)]
    metrics = frontier_axes(points)

    def record(repeats: list[PointRow]) -> Record:
        rows = rows_to_show(repeats)
        rates, notes = hit_rates(rows), troubles(repeats)
        ideal, measured = rates["ideal"], rates["measured"]
        if ideal is not None and measured is not None and ideal - measured > _MAX_SHORTFALL:
            notes.insert(0, _FELL_BEHIND)
        hits = {f"Hits, {kind}": _share(rate) for kind, rate in rates.items()}
        if measured is None:
            hits["Hits, measured"] = Numeric("not measured")
        return {
            "Server": names.server(rows, without=["hardware"]),
            "Arm": names.arm(rows[0]),
            "Sessions": Numeric(rows[0]["concurrency"]),
            **{title_of(name): Numeric(rounded(average(rows, name))) for name in metrics},
            **hits,
            "Overflows": Numeric(sum(row["over_context"] or 0 for row in rows) or ""),
            "Note": note_of(notes),
        }

    tables = []
    for title, rows in grouped(points, workload_and_gpu_type).items():
        cells = list(grouped(rows, lambda row: (row["cell_id"], row["arm"])).values())
        tables.append(Table.of(title, list(map(record, cells)), about=cells))
    notes = ["Hits are shares of the input tokens. The ideal is what an unlimited cache would have reached."]
    if missing := sum(row["prefix_cache_hit_rate"] is None for row in points):
        notes.append(
            f"The hit rate was not measured at {counted(missing, 'point')}, because the server gave no "
            "usable count of its hits."
        )
    return ReportSection("Sessions", notes, tables)


def _share(rate: float | None) -> Numeric:
    return Numeric(NOT_MEASURED if rate is None else f"{rate:.1%}")
