"""What each curve's KV cache holds, and the loads that had to wait for it."""

from sweep.analysis.kv_cache import requests_held, waited_for_cache
from sweep.analysis.names import Names, load_name, workload_and_gpu_type
from sweep.analysis.rows import distinct, grouped, in_grid_order, line_of, succeeded
from sweep.columns import PointRow
from sweep.core.words import some
from sweep.report.document import Alert, Numeric, Record, ReportSection, Table
from sweep.store.results import Results

_NOTE = (
    "The capacity is one worker's, as its engine reported it. The requests that fit are of this curve's "
    "average length, in all the workers that decode. More users than that wait for one another."
)


def kv_cache_section(results: Results, names: Names) -> ReportSection:
    def record(rows: list[PointRow]) -> Record:
        capacities = sorted(row["kv_capacity_tokens"] for row in rows if row["kv_capacity_tokens"])
        held = requests_held(rows)
        loads = distinct(load_name(row) for row in rows if waited_for_cache(row))
        return {
            "Workload": workload_and_gpu_type(rows[0]),
            "Server": names.server_and_arm(rows),
            "Capacity, tokens": Numeric(_range(capacities[0], capacities[-1])) if capacities else None,
            "Requests that fit": None if held is None else Numeric(f"{int(held):,}"),
            "Queued for it": Alert(some(loads)) if loads else None,
        }

    curves = [
        rows
        for rows in grouped(in_grid_order(succeeded(results.points)), line_of).values()
        if any(row["kv_capacity_tokens"] or waited_for_cache(row) for row in rows)
    ]
    return ReportSection("KV cache", [_NOTE], [Table.of("", list(map(record, curves)), about=curves)])


def _range(least: int, most: int) -> str:
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"
