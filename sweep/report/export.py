"""Writes the points in the formats that other tools read."""

import csv
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import datetime
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Literal

import pyarrow as pa

from sweep.analysis.best import rankings
from sweep.analysis.limits import check_limits, judged_value, overload
from sweep.analysis.names import Names
from sweep.analysis.rows import distinct, grouped, is_open_loop, played_sessions
from sweep.columns import PointRow
from sweep.columns.schema import POINTS
from sweep.core.errors import UsageError, suggest
from sweep.core.files import replacing
from sweep.core.words import counted, marked
from sweep.inferencex.export import inferencex_result
from sweep.report.formatting import OVERLOADED, exclusion, limits_label, tally_of
from sweep.store.files import read_table
from sweep.store.results import Results

_STEADY = "steady"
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


def export(
    results: Results, format: Literal["arrow", "csv", "inferencex"], out: Path, arm: str | None = None
) -> str:
    """Writes the points to `out`, and returns a line that tells the user what was written."""
    if format == "inferencex":
        write: Callable[[Path], str] = _InferenceX(results, arm).write
    elif arm:
        raise UsageError(f"--arm is for the inferencex format. The {format} format has a column of arms.")
    else:
        write = partial(_write_arrow if format == "arrow" else _write_csv, results)
    return save(results, out, write)


def save(results: Results, out: Path, write: Callable[[Path], str]) -> str:
    """`write` fills a file, and says what it holds."""
    try:
        destination = _destination(out, results.directory)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with replacing(destination) as path:
            written = write(path)
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror or error}.") from None
    return f"Wrote {out}: {marked(written, results.simulated)}."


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
    """From the rows and not from their file, so that it has what they gain and hide when they are opened."""
    rows = results.all_points
    metadata = read_table(results.directory / "points.parquet", columns=[]).schema.metadata
    if b"run" in metadata:
        metadata |= {b"run": json.dumps(asdict(results.run))}
    table = pa.Table.from_pylist(rows, POINTS.with_metadata(metadata))
    with path.open("wb") as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)
    return _count_of(rows)


def _write_csv(results: Results, path: Path) -> str:
    run, rows = results.run, results.all_points
    names = Names(results.points or rows, results.evals, run.arms)
    found = rankings(results.points, run.limits, run.tuning)
    best = {row["row_id"] for ranking in found if ranking.winner for row in ranking.winner.peak}
    columns: dict[str, Callable[[PointRow], object]] = {name: itemgetter(name) for name in POINTS.names}
    for axis in distinct(axis for row in rows for axis in row["axes"] or ()):
        columns[f"axes.{axis}"] = partial(_axis_value, axis=axis)
    columns["server_name"] = lambda row: names.server([row])
    columns["best"] = lambda row: row["row_id"] in best
    columns["overload"] = overload
    if run.limits:
        columns["within_limits"] = lambda row: limits_label([row], run.limits)
        columns["limits_reason"] = lambda row: check_limits(row, run.limits).reason
        columns |= {f"judged.{metric}": partial(judged_value, metric=metric) for metric in run.limits}
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_csv_cell(cell(row)) for cell in columns.values()] for row in rows)
    return _count_of(rows)


def _axis_value(row: PointRow, axis: str) -> str | None:
    return (row["axes"] or {}).get(axis)


def _count_of(rows: Sequence[PointRow]) -> str:
    flawed = tally_of(exclusion(row) or (OVERLOADED if overload(row) else None) for row in rows)
    return counted(len(rows), "point") + (f", of which {flawed}" if flawed else "")


def _csv_cell(cell: object) -> object:
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False)
    if isinstance(cell, datetime):
        return cell.isoformat()
    if isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r"))):
        return f"'{cell}"  # without the quote, a spreadsheet would run it as a formula
    return cell


class _InferenceX:
    """The format cannot mark a result, so only those that need no mark are written."""

    def __init__(self, results: Results, arm: str | None) -> None:
        if results.simulated:
            raise UsageError(
                f"{results.directory} is simulated, and simulated rows are never exported as InferenceX "
                "results. Use the arrow or csv format, whose `simulated` column marks such rows."
            )
        arms = results.run.arms
        if arm and arm not in arms:
            raise UsageError(f"{results.directory} has no arm '{arm}'. {suggest(arm, arms)}")
        self._arm = arm or next(iter(arms), "")
        by_reason = grouped(results.points, self._why_left_out)
        self._rows = by_reason.pop(None, [])
        self._left_out = [f"{len(rows):,} {reason} and left out" for reason, rows in by_reason.items()]
        if not self._rows:
            what = "only steady-state points" if set(by_reason) == {_STEADY} else "no point to export"
            raise UsageError(
                f"{'; '.join([f'{results.directory} has {what}', *self._left_out])}. "
                "InferenceX's results are valid closed loops of a fixed count of requests, which "
                "load.measure=count gives. The arrow and csv formats take every point."
            )

    def write(self, path: Path) -> str:
        rows = self._rows
        path.write_text(json.dumps(list(map(inferencex_result, rows)), indent=2) + "\n", encoding="utf-8")
        remarks = {
            "of sessions that are not a timed run of 900 s or more": sum(map(_is_unofficial_replay, rows)),
            "with warnings": sum(bool(row["warnings"]) for row in rows),
            "with a percentile of too few samples": sum(bool(row["thin_percentiles"]) for row in rows),
            "with axis values": sum(bool(row["axes"]) for row in rows),
        }
        said = [f"{number:,} {text}" for text, number in remarks.items() if number]
        return "; ".join([counted(len(rows), "result"), *self._left_out, *said])

    def _why_left_out(self, row: PointRow) -> str | None:
        if self._arm not in row["arms"]:
            return f"from an arm other than {self._arm} (choose it with --arm)"
        if reason := exclusion(row):
            return reason
        if row["image"] and row["engine_commit"]:
            return "of a commit, which would pass for its image's own engine,"
        if is_open_loop(row) and not played_sessions(row):
            return "of an overloaded open loop" if overload(row) else "of an open loop"
        return _STEADY if row["measure"] == "steady" else None


def _is_unofficial_replay(row: PointRow) -> bool:
    load = json.loads(row["load"] or "{}")
    return played_sessions(row) and not (load.get("start_within") and load.get("duration_s", 0) >= 900)
