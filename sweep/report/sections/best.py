"""The sentences that name the best server for each workload."""

from collections.abc import Sequence

from sweep.analysis.capacity import capacities
from sweep.analysis.frontier import dots_of, frontier, frontier_axes
from sweep.analysis.names import Names, joined, load_name, workload_name
from sweep.analysis.rows import SEE_WARNINGS, average, grouped, run_of, succeeded, warned
from sweep.columns import PointRow
from sweep.report.formatting import rounded
from sweep.store.results import Results

_MAX_WORKLOADS = 6


def best_lines(results: Results, names: Names) -> list[str]:
    """With limits, the most throughput within them. Without, the two ends of the frontier."""

    def name(rows: Sequence[PointRow]) -> str:
        server = joined(names.server(rows), names.arm(rows[0]))
        asides = ", ".join(filter(None, [run_of(rows[0]), f"⚠ {SEE_WARNINGS}" * warned(*rows)]))
        return f"{server} at {load_name(rows[0])}{f' ({asides})' if asides else ''}"

    lines = []
    for workload, rows in grouped(results.points, workload_name).items():
        interactivity, metric = frontier_axes(rows)
        unit = f"{metric.partition('_')[0]} tok/s" + " per GPU" * metric.endswith("_per_gpu")
        if limits := results.run.limits:
            within = [found.highest for found in capacities(rows, limits) if found.highest]
            best = max(within, key=lambda repeats: average(repeats, metric) or 0, default=None)
            answer = f"{name(best)}, with {rounded(average(best, metric))} {unit}" if best else "none"
            lines.append(f"Best within the limits for {workload}: {answer}.")
        elif line := frontier(dots_of(succeeded(rows), interactivity, metric)):
            most, fastest = line[-1], line[0]
            lines.append(
                f"Best for {workload}: {name(most.rows)}, with {rounded(most.y)} {unit} at "
                f"{rounded(most.x)} tok/s/user."
                + f" Fastest for each user: {name(fastest.rows)}, with {rounded(fastest.x)} tok/s."
                * (len(line) > 1)
            )
    if lines and len(results.run.arms) > 1:
        lines[0] += " This ranks the means. Only a verdict says whether one arm really beats another."
    return lines[:_MAX_WORKLOADS] + ["The charts show the other workloads."] * (len(lines) > _MAX_WORKLOADS)
