"""What a run prints last: its results, its failures, and where the files are."""

from collections import Counter
from collections.abc import Iterator, Sequence

from sweep.analysis.capacity import Capacity, capacities
from sweep.analysis.rows import SEE_WARNINGS, grouped, measure_of, method_of, status_label, warned
from sweep.columns import EvalRow, PointRow
from sweep.metrics import metric_of, title_of
from sweep.plan.labels import lengths_label, load_label, server_label
from sweep.report.commands import shell_line
from sweep.report.contents import progress
from sweep.report.document import Numeric, Record, Table
from sweep.report.formatting import any_thin
from sweep.report.tuning import tuning_lines, winners_command
from sweep.store.failures import failures_among
from sweep.store.results import Results
from sweep.words import counted

_MAX_ROWS = 200
_MAX_CAUSES = 10
_METRICS = (
    "output_throughput",
    "output_throughput_per_gpu",
    "output_throughput_per_user",
    "median_ttft_ms",
    "median_tpot_ms",
)


def closing_lines(results: Results, superseded: int = 0) -> Iterator[str]:
    directory, with_arm = results.directory, len(results.run.arms) > 1
    simulated = ": simulated by a stand-in server, not measured" if results.simulated else ""
    yield f"\n{results.run.experiment}{simulated}"
    yield from (line.replace("⚠ ", "") for line in tuning_lines(results))
    if command := winners_command(results):
        yield f"Its command:\n  {shell_line(command)}\n"
    yield from _table(_points(results.points, with_arm))
    yield from _table([_eval(row, with_arm) for row in results.evals])
    yield from _table(_highest_loads(results, with_arm))
    yield from _warnings(results.points, with_arm)
    yield from _failures(results)
    yield from (line.removeprefix("⚠ ") for line in progress(results))
    if superseded:
        yield f"This run replaced {counted(superseded, 'earlier row')}, now in {directory / 'superseded'}."
    yield f"Results: {directory / 'points.parquet'}"
    yield f"Reports: {directory / 'report.md'} and {directory / 'report.html'}"


def _warnings(points: Sequence[PointRow], with_arm: bool) -> Iterator[str]:
    warned = [(warning, row) for row in points for warning in row["warnings"] or ()]
    for warning, [(_, row), *others] in grouped(warned, lambda item: item[0]).items():
        place = f"{server_label(row, with_arm)} {lengths_label(row)} {load_label(row)}"
        which = f"{len(others) + 1:,} points, such as" if others else "1 point:"
        yield f"warning: {warning} ({which} {place})"


def _failures(results: Results) -> Iterator[str]:
    rows: list[PointRow | EvalRow] = [*results.points, *results.evals]
    causes = Counter((row["status"], row["error"], row["log"]) for row in failures_among(rows)).most_common()
    for (status, error, log), times in causes[:_MAX_CAUSES]:
        yield f"{counted(times, 'row')} failed, {status}: {error}"
        if log:
            yield f"  Log: {results.directory / log}"
    if others := sum(times for _, times in causes[_MAX_CAUSES:]):
        yield f"{counted(others, 'more row')} failed. The reports give each cause."
    if causes:
        yield "docs/failures.md explains each status. If you correct the recipe, its rows run again."
        yield "To run the failed rows again as they are, add retry_failed=true.\n"


def _points(rows: Sequence[PointRow], with_arm: bool) -> list[Record]:
    places = [(server_label(row, with_arm), lengths_label(row), load_label(row)) for row in rows]
    lookalikes = len(set(places)) < len(places)
    return [
        {
            "server": server,
            "row": row["grid_row"] if lookalikes else "",
            "in/out": lengths,
            "load": load + " steady" * (measure_of(row) == "steady"),
            "status": status_label(row).removeprefix("⚠ "),  # a terminal may not have that character
            **{title_of(name): _number(metric_of(row, name), ",.1f") for name in _METRICS},
            "note": SEE_WARNINGS * warned(row),
        }
        for row, (server, lengths, load) in zip(rows, places, strict=True)
    ]


def _eval(row: EvalRow, with_arm: bool) -> Record:
    return {
        "server": server_label(row, with_arm),
        "eval": f"{row['eval']} c{row['concurrency']}",
        "status": row["status"],
        "score": _number(row["score"], ".3f"),
        "failed requests, not scored": _number(row["failed"] or None, ","),
    }


def _highest_loads(results: Results, with_arm: bool) -> list[Record]:
    return [
        {
            "server": server_label(found.tried[0], with_arm),
            "in/out": lengths_label(found.tried[0]),
            "method": method_of(found.tried[0]),
            "highest load within the limits": load_label(found.highest[0]) if found.highest else "none",
            "note": _capacity_note(found),
        }
        for found in (capacities(results.points, results.run.limits) if results.run.limits else [])
    ]


def _capacity_note(capacity: Capacity) -> str:
    notes = [f"too few requests for {name}" for name in capacity.limits if any_thin(capacity.highest, name)]
    if level := capacity.undecided:
        notes.append(f"the server may carry more: at {load_label(level.rows[0])}, {level.check.reason}")
    return "; ".join(notes + [SEE_WARNINGS] * warned(*capacity.deciding))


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
