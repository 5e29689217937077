"""What a run prints last: its results, its failures, and where the files are."""

from collections import Counter
from collections.abc import Iterator, Sequence

from sweep.plan.labels import lengths_label, load_label, server_label
from sweep.report.limits import capacities
from sweep.report.rows import is_simulated
from sweep.store.files import Row
from sweep.store.results import Results
from sweep.words import counted

_MOST_ROWS = 200
_FIGURES = {
    "output tok/s": "output_throughput",
    "total/GPU": "total_token_throughput_per_gpu",
    "tok/s/user": "output_throughput_per_user",
    "median TTFT ms": "median_ttft_ms",
    "median TPOT ms": "median_tpot_ms",
}

Record = dict[str, str]  # a line of a table, by column title


def closing_lines(results: Results, failures: Sequence[Row]) -> Iterator[str]:
    directory, with_arm = results.directory, len(results.run.arms) > 1
    simulated = ": simulated by a stand-in server, not measured" if is_simulated(results) else ""
    yield f"\n{results.run.experiment}{simulated}"
    yield from _table(_points(results.points, with_arm))
    yield from _table([_check(row, with_arm) for row in results.evals])
    yield from _table(_highest_loads(results, with_arm))
    for warning, times in Counter(w for row in results.points for w in row["warnings"] or ()).most_common(5):
        yield f"warning: {warning} ({counted(times, 'point')})"
    causes = Counter((row["status"], row["error"], row.get("log")) for row in failures)
    for (status, error, log), times in causes.most_common(10):
        yield f"{counted(times, 'row')} failed, {status}: {error}"
        if log:
            yield f"  Log: {directory / log}"
    if failures:
        yield "docs/failures.md says what to do. Add retry_failed=true to run failed rows again.\n"
    yield f"Results: {directory / 'points.parquet'}"
    yield f"Reports: {directory / 'report.md'} and {directory / 'report.html'}"


def _points(rows: Sequence[Row], with_arm: bool) -> list[Record]:
    places = [(server_label(row, with_arm), lengths_label(row), load_label(row)) for row in rows]
    lookalikes = len(set(places)) < len(places)
    return [
        {
            "server": server,
            "row": row["grid_row"] if lookalikes else "",
            "in/out": lengths,
            "load": load,
            "status": "failed a check"
            if row["status"] == "ok" and row["checks_passed"] is False
            else row["status"],
            **{title: "" if row[name] is None else f"{row[name]:,.1f}" for title, name in _FIGURES.items()},
        }
        for row, (server, lengths, load) in zip(rows, places, strict=True)
    ]


def _check(row: Row, with_arm: bool) -> Record:
    return {
        "server": server_label(row, with_arm),
        "check": f"{row['eval']} c{row['concurrency']}",
        "status": row["status"],
        "score": "" if row["score"] is None else f"{row['score']:.3f}",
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


def _table(records: Sequence[Record]) -> Iterator[str]:
    """Empty columns are left out."""
    if not records:
        return
    shown = records[:_MOST_ROWS]
    columns = []
    for title in records[0]:
        if any(record[title] for record in shown):
            cells = [title, *(record[title] or "-" for record in shown)]
            pad, width = str.rjust if title in _FIGURES else str.ljust, max(map(len, cells))
            columns.append([pad(cell, width) for cell in cells])
    yield from ("  ".join(line).rstrip() for line in zip(*columns, strict=True))
    if len(records) > len(shown):
        yield f"{len(records) - len(shown):,} more rows are in the files."
    yield ""
