"""What a run prints last: its results, its failures, and where the files are."""

from collections import Counter
from collections.abc import Iterator, Sequence

from sweep.columns import EvalRow, PointRow
from sweep.metrics import metric_of, title_of
from sweep.plan.labels import lengths_label, load_label, server_label
from sweep.report.document import Numeric, Record, Table
from sweep.report.limits import capacities
from sweep.report.rows import status_label
from sweep.store.files import Row
from sweep.store.results import Results
from sweep.words import counted

_MAX_ROWS = 200
_METRICS = (
    "output_throughput",
    "output_throughput_per_gpu",
    "output_throughput_per_user",
    "median_ttft_ms",
    "median_tpot_ms",
)


def closing_lines(results: Results, failures: Sequence[Row]) -> Iterator[str]:
    directory, with_arm = results.directory, len(results.run.arms) > 1
    simulated = ": simulated by a stand-in server, not measured" if results.simulated else ""
    yield f"\n{results.run.experiment}{simulated}"
    yield from _table(_points(results.points, with_arm))
    yield from _table([_eval(row, with_arm) for row in results.evals])
    yield from _table(_highest_loads(results, with_arm))
    for warning, times in Counter(w for row in results.points for w in row["warnings"] or ()).most_common(5):
        yield f"warning: {warning} ({counted(times, 'point')})"
    causes = Counter((row["status"], row["error"], row.get("log")) for row in failures)
    for (status, error, log), times in causes.most_common(10):
        yield f"{counted(times, 'row')} failed, {status}: {error}"
        if log:
            yield f"  Log: {directory / log}"
    if failures:
        yield "docs/failures.md explains each status. To run the failed rows again, add retry_failed=true.\n"
    yield f"Results: {directory / 'points.parquet'}"
    yield f"Reports: {directory / 'report.md'} and {directory / 'report.html'}"


def _points(rows: Sequence[PointRow], with_arm: bool) -> list[Record]:
    places = [(server_label(row, with_arm), lengths_label(row), load_label(row)) for row in rows]
    lookalikes = len(set(places)) < len(places)
    return [
        {
            "server": server,
            "row": row["grid_row"] if lookalikes else "",
            "in/out": lengths,
            "load": load,
            "status": status_label(row).removeprefix("⚠ "),  # a terminal may not have that character
            **{title_of(name): _number(metric_of(row, name), ",.1f") for name in _METRICS},
        }
        for row, (server, lengths, load) in zip(rows, places, strict=True)
    ]


def _eval(row: EvalRow, with_arm: bool) -> Record:
    return {
        "server": server_label(row, with_arm),
        "eval": f"{row['eval']} c{row['concurrency']}",
        "status": row["status"],
        "score": _number(row["score"], ".3f"),
    }


def _highest_loads(results: Results, with_arm: bool) -> list[Record]:
    return [
        {
            "server": server_label(found.tried[0], with_arm),
            "in/out": lengths_label(found.tried[0]),
            "highest load within the limits": load_label(found.best[0]) if found.best else "none",
        }
        for found in (capacities(results.points, results.run.limits) if results.run.limits else [])
    ]


def _number(number: float | None, style: str) -> Numeric | None:
    return None if number is None else Numeric(format(number, style))


def _table(records: Sequence[Record]) -> Iterator[str]:
    """The lines of an aligned table. Its titles are the report's, begun in lower case."""
    if not records:
        return
    table, columns = Table.of("", records[:_MAX_ROWS]), []
    for title, numeric, *values in zip(table.header, table.numeric, *table.rows, strict=True):
        cells = [title[0].lower() + title[1:], *(value or "-" for value in values)]
        pad, width = str.rjust if numeric else str.ljust, max(map(len, cells))
        columns.append([pad(cell, width) for cell in cells])
    yield from ("  ".join(line).rstrip() for line in zip(*columns, strict=True))
    if len(records) > _MAX_ROWS:
        yield f"{len(records) - _MAX_ROWS:,} more rows are in the files."
    yield ""
