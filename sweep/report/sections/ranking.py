"""Servers ranked by their throughput within the user's limits."""

from collections.abc import Sequence

from sweep.report.document import Figure, Section, Table
from sweep.report.figures import figure, or_whole_server, title_of
from sweep.report.limits import Capacity, capacities
from sweep.report.names import Names, arm_name, load_name, workload_name
from sweep.report.rows import average, failed_checks, grouped, succeeded
from sweep.report.sections.speed import FAILED_CHECKS
from sweep.store.results import Results, RunInfo

_COSTS = {
    "Cost, 1M output tokens": "output_throughput_per_gpu",
    "Cost, 1M tokens in and out": "total_token_throughput_per_gpu",
}


def ranking_section(results: Results, names: Names) -> Section:
    run = results.run
    found = capacities(results.points, run.limits) if run.limits else []
    limits = "; ".join(f"{column} at most {most:,g}" for column, most in run.limits.items())
    notes = [f"Limits: {limits}."]
    if not any(capacity.best for capacity in found):
        notes.append("No load meets the limits on any server.")
    if prices := ", ".join(f"{card} {price:g}" for card, price in run.gpu_hour_price.items()):
        notes.append(f"Costs assume full use, at these prices for a GPU-hour: {prices}.")
    by_workload = grouped(found, lambda capacity: workload_name(capacity.tried[0]))
    return Section("Within the limits", notes, [_ranked(*item, run, names) for item in by_workload.items()])


def _ranked(workload: str, found: Sequence[Capacity], run: RunInfo, names: Names) -> Table:
    throughput = or_whole_server("output_throughput_per_gpu", [row for one in found for row in one.tried])
    ranked = sorted(found, key=lambda capacity: average(capacity.best, throughput) or -1, reverse=True)
    records = [
        {
            "Rank": Figure(rank) if capacity.best else None,
            "Server": names.server(capacity.tried),
            "Arm": arm_name(capacity.tried[0]) if len(run.arms) > 1 else None,
            "Highest load": load_name(capacity.best[0]) if capacity.best else "no load meets the limits",
            **{
                title_of(name): Figure(figure(average(capacity.best, name)))
                for name in (throughput, *run.limits)
            },
            **{
                title: Figure(figure(capacity.cost_of_a_million(column, run.gpu_hour_price)))
                for title, column in _COSTS.items()
            },
            "Note": _note(capacity),
        }
        for rank, capacity in enumerate(ranked, 1)
    ]
    return Table.of(workload, records)


def _note(capacity: Capacity) -> str:
    if failed_checks(capacity.tried):
        return FAILED_CHECKS
    if not succeeded(capacity.tried):
        return "every point failed"
    missed = capacity.next_load
    return f"missed at {load_name(missed)}" if missed else "no heavier load was tried"
