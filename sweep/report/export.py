"""Writes the points in the formats that other tools read."""

import csv
import json
from datetime import datetime
from pathlib import Path
from typing import Literal

import pyarrow as pa

from sweep.analysis.rows import distinct, failed_an_eval, measure_of, played_sessions, succeeded
from sweep.columns import PointRow
from sweep.errors import UsageError
from sweep.report.inferencex import inferencex_result
from sweep.store.files import read_table, replacing
from sweep.store.results import Results
from sweep.store.schema import POINTS
from sweep.words import counted

_FORMULA_STARTS = ("=", "+", "-", "@")
_THE_RUNS_OWN = {
    "journal.jsonl",
    "config.yaml",
    "report.md",
    "report.html",
    "requests",
    "answers",
    "logs",
    "profiles",
}


def export(results: Results, format: Literal["arrow", "csv", "inferencex"], out: Path) -> str:
    """Writes the points to `out`, and returns a line that tells the user what was written."""
    if format == "inferencex":
        _require_measurements(results)
    write = {"arrow": _write_arrow, "csv": _write_csv, "inferencex": _write_inferencex}[format]
    try:
        with replacing(_destination(out, results.directory)) as partial:
            written = write(results, partial)
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror or error}.") from None
    return f"Wrote {out}: {written}{' (simulated)' if results.simulated else ''}."


def _require_measurements(results: Results) -> None:
    if results.simulated:
        raise UsageError(
            f"{results.directory} is simulated, and simulated rows are never exported as InferenceX results. "
            "Use the arrow or csv format, whose `simulated` column marks such rows."
        )
    if not succeeded(results.points):
        raise UsageError(f"{results.directory} has no point that succeeded, so there is no result to export.")
    if not _fixed_count_points(results):
        raise UsageError(
            f"{results.directory} has only steady-state points, and InferenceX's results cover a fixed count "
            "of requests. Use the arrow or csv format, or run again with load.measure=count."
        )


def _fixed_count_points(results: Results) -> list[PointRow]:
    return [row for row in succeeded(results.points) if measure_of(row) == "count"]


def _destination(out: Path, directory: Path) -> Path:
    path, directory = out.resolve(), directory.resolve()
    if path.is_relative_to(directory) and (
        path.suffix == ".parquet" or _THE_RUNS_OWN.intersection(path.relative_to(directory).parts[:1])
    ):
        raise UsageError(f"{out} would replace, or be read as, one of the run's files. Choose another path.")
    if path.exists() and not path.is_file():
        raise UsageError(f"Cannot write {out}: it is not a regular file. Give the name of a file.")
    return path


def _write_arrow(results: Results, path: Path) -> str:
    table = read_table(results.directory / "points.parquet")
    with path.open("wb") as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)
    return counted(table.num_rows, "point")


def _write_csv(results: Results, path: Path) -> str:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        axes = distinct(axis for row in results.points for axis in row["axes"] or ())
        writer.writerow([*POINTS.names, *(f"axes.{axis}" for axis in axes)])
        for row in (rows := [*results.points, *results.profiled]):
            writer.writerow(
                map(_csv_cell, [*map(row.get, POINTS.names), *map((row["axes"] or {}).get, axes)])
            )
    return counted(len(rows), "point")


def _csv_cell(cell: object) -> object:
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False)
    if isinstance(cell, datetime):
        return cell.isoformat()
    if isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r"))):
        return f"'{cell}"  # without the quote, a spreadsheet would run it as a formula
    return cell


def _is_unofficial_replay(row: PointRow) -> bool:
    load = json.loads(row["load"] or "{}")
    return played_sessions(row) and not (load.get("start_within") and load.get("duration_s", 0) >= 900)


def _write_inferencex(results: Results, path: Path) -> str:
    rows, good = _fixed_count_points(results), succeeded(results.points)
    path.write_text(json.dumps([inferencex_result(row) for row in rows], indent=2) + "\n", encoding="utf-8")
    # The format has no field for any of these, so the user is told instead.
    remarks = {
        "failed and left out": len(results.points) - len(good),
        "steady and left out": len(good) - len(rows),
        "of sessions that are not a timed run of 900 s or more": sum(map(_is_unofficial_replay, rows)),
        "with warnings": sum(bool(row["warnings"]) for row in rows),
        "with a percentile of too few samples": sum(bool(row["thin_percentiles"]) for row in rows),
        "with axis values": sum(bool(row["axes"]) for row in rows),
        "from a server that failed an eval": sum(map(failed_an_eval, rows)),
        "from an arm other than the baseline": sum(results.run.arms[0] not in row["arms"] for row in rows),
    }
    return "; ".join([counted(len(rows), "result"), *(f"{n:,} {text}" for text, n in remarks.items() if n)])
