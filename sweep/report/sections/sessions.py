"""For replayed sessions: InferenceX's metrics, and how close the prefix cache came to the ideal."""

from collections.abc import Sequence
from statistics import fmean

from sweep.analysis.frontier import frontier_axes
from sweep.analysis.names import Names, workload_and_gpu_type
from sweep.analysis.rows import average, grouped, in_grid_order, metric_values, played_sessions, succeeded
from sweep.columns import PointRow
from sweep.metrics import title_of
from sweep.report.document import Numeric, Record, ReportSection, Table
from sweep.report.formatting import NOT_MEASURED, rounded
from sweep.store.results import Results

_MAX_SHORTFALL = 0.05
_FELL_BEHIND = "⚠ far below the ideal"


def hit_rates(rows: Sequence[PointRow]) -> dict[str, float | None]:
    """The means over these rows."""
    columns = ("gpu_cache_hit_rate", "cpu_cache_hit_rate", "ideal_cache_hit_rate")
    gpu, cpu, ideal = (fmean(values) if (values := metric_values(rows, name)) else None for name in columns)
    measured = None if gpu is None else gpu + (cpu or 0)
    return {"ideal": ideal, "measured": measured, "on the GPU": gpu, "on the CPU": cpu}


def sessions_section(results: Results, names: Names) -> ReportSection:
    points = [row for row in in_grid_order(succeeded(results.points)) if played_sessions(row)]
    metrics = frontier_axes(points)

    def record(rows: list[PointRow]) -> Record:
        rates = hit_rates(rows)
        ideal, measured = rates["ideal"], rates["measured"]
        has_fallen = ideal is not None and measured is not None and ideal - measured > _MAX_SHORTFALL
        return {
            "Server": names.server(rows, without=["hardware"]),
            "Arm": names.arm(rows[0]),
            "Sessions": Numeric(rows[0]["concurrency"]),
            **{title_of(name): Numeric(rounded(average(rows, name))) for name in metrics},
            **{f"Hits, {kind}": _share(rate) for kind, rate in rates.items()},
            "Overflows": Numeric(sum(row["over_context"] or 0 for row in rows) or ""),
            "Note": _FELL_BEHIND if has_fallen else None,
        }

    tables = [
        Table.of(title, list(map(record, grouped(rows, lambda row: (row["cell_id"], row["arm"])).values())))
        for title, rows in grouped(points, workload_and_gpu_type).items()
    ]
    note = "Hits are shares of the input tokens. The ideal is what an unlimited cache would have reached."
    return ReportSection("Sessions", [note], tables)


def _share(rate: float | None) -> Numeric:
    return Numeric(NOT_MEASURED if rate is None else f"{rate:.1%}")
