"""What a run prints last: its results, its failures, and where the files are."""

from collections import Counter
from collections.abc import Iterator, Sequence

from sweep.plan.labels import count, lengths_label, load_label, server_label
from sweep.store.files import Row
from sweep.store.results import Results

_MOST_ROWS = 200
_FIGURES = {
    "output tok/s": "output_throughput",
    "total/GPU": "total_token_throughput_per_gpu",
    "tok/s/user": "output_throughput_per_user",
    "TTFT ms": "median_ttft_ms",
    "TPOT ms": "median_tpot_ms",
}


def closing_lines(results: Results, failures: Sequence[Row]) -> Iterator[str]:
    points, directory = results.points, results.directory
    if points:
        simulated = any(row["simulated"] for row in points)
        yield f"\n{results.run.experiment}" + (
            ": simulated by a stand-in server, not measured" if simulated else ""
        )
        yield from _table(points[:_MOST_ROWS], with_arm=len(results.run.arms) > 1)
        yield "Latencies are medians." + f" {len(points) - _MOST_ROWS:,} more rows are in the files." * (
            len(points) > _MOST_ROWS
        )
    for warning, times in Counter(w for row in points for w in row["warnings"] or ()).most_common(5):
        yield f"warning: {warning} ({count(times, 'point')})"
    causes = Counter((row["status"], row["error"], row.get("log")) for row in failures)
    for (status, error, log), times in causes.most_common(10):
        yield f"\n{count(times, 'row')} failed, {status}: {error}" + (
            f"\n  Log: {directory / log}" if log else ""
        )
    if failures:
        yield "docs/failures.md says what to do. Add retry_failed=true to run failed rows again."
    yield f"\nResults: {directory / 'points.parquet'}"
    yield f"Reports: {directory / 'report.md'} and {directory / 'report.html'}"


def _table(points: Sequence[Row], with_arm: bool) -> Iterator[str]:
    figures = {
        title: name for title, name in _FIGURES.items() if any(row[name] is not None for row in points)
    }
    lines = [["server", "in/out", "load", "status", *figures]]
    for row in points:
        status = (
            "failed a check" if row["status"] == "ok" and row["checks_passed"] is False else row["status"]
        )
        numbers = ["-" if row[name] is None else f"{row[name]:,.1f}" for name in figures.values()]
        lines.append([server_label(row, with_arm), lengths_label(row), load_label(row), status, *numbers])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = enumerate(zip(line, widths, strict=True))
        yield "  ".join(
            cell.ljust(width) if index < 4 else cell.rjust(width) for index, (cell, width) in cells
        )
