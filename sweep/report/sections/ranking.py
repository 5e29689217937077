"""Servers ranked by their throughput within the user's limits."""

from collections.abc import Iterable, Sequence

from sweep.analysis.capacity import Capacity, capacities, cost_of_a_million
from sweep.analysis.names import Names, load_name, workload_name
from sweep.analysis.rows import (
    FAILED_EVAL,
    SEE_WARNINGS,
    average,
    failed_an_eval,
    grouped,
    run_of,
    succeeded,
    warned,
)
from sweep.columns import PointRow
from sweep.metrics import failures_reach, title_of
from sweep.report.document import Numeric, ReportSection, Table
from sweep.report.formatting import THIN_NOTE, any_thin, or_whole_server, rounded, shown
from sweep.status import Status
from sweep.store.results import Results, RunInfo

_COSTS = {
    "Cost, 1M output tokens": "output_throughput_per_gpu",
    "Cost, 1M tokens in and out": "total_token_throughput_per_gpu",
}


def ranking_section(results: Results, names: Names) -> ReportSection:
    run = results.run
    found = capacities(results.points, run.limits) if run.limits else []
    limits = "; ".join(f"{column} at most {limit:,g}" for column, limit in run.limits.items())
    notes = [f"Limits: {limits}."]
    if not any(capacity.highest or capacity.undecided for capacity in found):
        notes.append("No load meets the limits on any server.")
    if prices := ", ".join(f"{gpu_type} {price:g}" for gpu_type, price in run.gpu_hour_price.items()):
        notes.append(f"Costs assume fully used GPUs, at these prices for a GPU-hour: {prices}.")
    if any(any_thin(capacity.highest, *run.limits) for capacity in found):
        notes.append(THIN_NOTE)
    by_workload = grouped(found, lambda capacity: workload_name(capacity.tried[0]))
    return ReportSection(
        "Within the limits", notes, [_ranked(*item, run, names) for item in by_workload.items()]
    )


def _ranked(workload: str, found: Sequence[Capacity], run: RunInfo, names: Names) -> Table:
    throughput = or_whole_server("output_throughput_per_gpu", [row for one in found for row in one.tried])
    ranked = sorted(found, key=lambda capacity: average(capacity.highest, throughput) or -1, reverse=True)
    metrics = (throughput, *run.limits)
    records = [
        {
            "Rank": Numeric(rank) if capacity.highest else None,
            "Server": names.server(capacity.tried),
            "Run": run_of(capacity.tried[0]),
            "Arm": names.arm(capacity.tried[0]),
            "Highest load": _highest_load(capacity),
            **{
                title_of(name): Numeric(shown(average(capacity.highest, name), capacity.highest, name))
                for name in metrics
            },
            **{
                title: Numeric(
                    rounded(
                        cost_of_a_million(
                            run.gpu_hour_price.get(capacity.tried[0]["hardware"] or ""),
                            average(capacity.highest, column),
                        )
                    )
                )
                for title, column in _COSTS.items()
            },
            "Note": "; ".join([_note(capacity)] + [SEE_WARNINGS] * warned(*capacity.deciding)),
        }
        for rank, capacity in enumerate(ranked, 1)
    ]
    return Table.of(workload, records, about=[capacity.tried for capacity in ranked])


def _highest_load(capacity: Capacity) -> str:
    if not capacity.highest:
        return "not known" if capacity.undecided else "no load meets the limits"
    return ("at least " if capacity.undecided else "") + load_name(capacity.highest[0])


def _note(capacity: Capacity) -> str:
    if failed_an_eval(*capacity.tried):
        return FAILED_EVAL
    if level := capacity.undecided:
        return f"⚠ at {load_name(level.rows[0])}, {level.check.reason}"
    if not succeeded(capacity.tried):
        return "every point failed"
    if capacity.next_level is None:
        return "no heavier load was tried"
    missed = capacity.next_level.rows[0]
    return f"missed at {load_name(missed)}{_why_missed(missed, capacity.limits)}"


def _why_missed(row: PointRow, limits: Iterable[str]) -> str:
    """Empty in the ordinary case, in which a metric was over its limit."""
    for name in limits:
        if failures_reach(row, name):
            return f", where {row['failed']:,} failed"
        if row["status"] == Status.OK and row.get(name) is None:
            return f", where {name} has no value"
    return ""
