"""Finds several results directories, names them, and reads them in the order in which they ran."""

import glob
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar, cast

import pyarrow as pa

from sweep.analysis.limits import failures_among
from sweep.analysis.statistics import StoppingRule
from sweep.analysis.verdicts import Criteria, Side
from sweep.columns.schema import POINTS
from sweep.core.errors import UsageError
from sweep.core.version import __version__
from sweep.store.files import read_journal, read_table, rows_of
from sweep.store.live import HEARTBEAT_FILE
from sweep.store.results import Results, RunInfo
from sweep.store.upgrade import stored_command, upgraded_rows

Opened = TypeVar("Opened")
PathOrGlob = str | os.PathLike[str]
_POINTS = "points.parquet"
_JOURNAL = "journal.jsonl"
_RUN_FILES = (_POINTS, _JOURNAL, HEARTBEAT_FILE, "boots.parquet", "evals.parquet")
_RUN = pa.field("run", pa.string(), metadata={"description": "The name of the run's directory."})


@dataclass(frozen=True)
class Run:
    name: str
    started_at: datetime
    results: Results


@dataclass(frozen=True)
class DamagedRun:
    """A run whose tables cannot be read, or which never saved any."""

    name: str
    cause: str
    is_newest: bool  # no run that can be read began after it

    @property
    def note(self) -> str:
        return f"The run {self.name} was left out. {self.cause}"


@dataclass(frozen=True)
class Found:
    directories: dict[str, Path]  # by the run's name
    notes: list[str]  # about the folders that were passed over


def find_runs(paths: Iterable[PathOrGlob]) -> Found:
    """A folder in which no run began is passed over with a note. A path that matches nothing is refused."""
    folders: dict[Path, Path] = {}
    for path in paths:
        for folder in _folders(os.fspath(path)):
            folders.setdefault(folder.resolve(), folder)  # a link such as `latest` is no second run
    runs = {real: folder for real, folder in folders.items() if _is_run_folder(folder)}
    empty = [folder for real, folder in folders.items() if real not in runs]
    if not runs:
        given = empty[0] if empty else "The path"
        raise UsageError(f"{given} is not a results directory: it has no {_POINTS}.")
    notes = [f"{folder} was left out, because it has no {_POINTS}." for folder in empty]
    return Found(dict(zip(_names(list(runs)), runs.values(), strict=True)), notes)


def require_comparable(runs: Iterable[Results]) -> None:
    kinds = {run.simulated: run.directory for run in runs if run.points or run.evals}
    if len(kinds) > 1:
        raise UsageError(f"{kinds[True]} is simulated and {kinds[False]} is not, so they cannot be compared.")


def open_runs(found: Found) -> tuple[list[Run], list[DamagedRun]]:
    """The readable runs, oldest first, and the others. Simulated and real runs are refused together."""
    opened, causes = _open_each(found, Results.open)
    runs = [
        Run(name, _start(results.directory, (row["started_at"] for row in results.points)), results)
        for name, results in opened.items()
    ]
    require_comparable(run.results for run in runs)
    runs.sort(key=lambda run: (run.started_at, run.name))
    damaged = [
        DamagedRun(name, why, _began_after(found.directories[name], runs)) for name, why in causes.items()
    ]
    return runs, damaged


def points_of_runs(paths: Iterable[PathOrGlob]) -> pa.Table:
    """A column that a run's release did not have is null in its rows, unless an upgrade works it out."""
    found, tables = find_runs(paths), {}
    opened, causes = _open_each(found, _read_points)
    for note in [
        *found.notes,
        *(DamagedRun(name, why, is_newest=False).note for name, why in causes.items()),
    ]:
        warnings.warn(note, stacklevel=3)
    for name, table in opened.items():
        start = _start(found.directories[name], table["started_at"].to_pylist())
        tables[start, name] = table.add_column(0, _RUN, pa.repeat(name, len(table)))
    every_column = POINTS.insert(0, _RUN).empty_table()
    return pa.concat_tables([every_column, *map(tables.get, sorted(tables))], promote_options="default")


def side_of(results: Results, name: str) -> Side:
    run = results.run
    rows: list[Any] = [*results.points, *results.evals]
    failures = {row["row_id"] for row in failures_among(rows, run.limits)}
    unfinished = run.unfinished_points + run.unfinished_checks
    return Side(
        name, run.arms, results.points, results.evals, results.answers, failures, run.limits, unfinished
    )


def criteria_of(run: RunInfo, metrics: Sequence[str] = (), margin: float | None = None) -> Criteria:
    """The criteria of a gate. `metrics` and `margin` replace the run's own, and such a margin is also the
    threshold.
    """
    margin, threshold = (run.margin, max(run.threshold, run.margin)) if margin is None else (margin, margin)
    stopping = StoppingRule(run.max_repeats, threshold) if run.max_repeats else None
    return Criteria(
        metrics or run.deciding_metrics, margin, threshold, stopping=stopping, max_drift=run.max_drift
    )


def _open_each(found: Found, read: Callable[[Path], Opened]) -> tuple[dict[str, Opened], dict[str, str]]:
    """What could be read of each run, and why the others could not. It is an error only if none can."""
    opened, causes = {}, {}
    for name, directory in found.directories.items():
        try:
            opened[name] = read(directory)
        except UsageError as error:
            causes[name] = str(error) if (directory / _POINTS).exists() else f"{directory} has no {_POINTS}."
        except (ValueError, TypeError, KeyError) as error:  # no checksum covers a table's metadata
            causes[name] = f"Cannot read {directory}: {error!r}"
    if not opened:
        raise UsageError(next(iter(causes.values())))
    return opened, causes


def _read_points(directory: Path) -> pa.Table:
    table = read_table(directory / _POINTS)
    if table["sweep_version"].unique().to_pylist() == [__version__]:
        return table
    # Converting a column is slow, so the empty ones are not read, and only those that change are written.
    nulls = dict.fromkeys(POINTS.names)
    filled = table.select([name for name in table.column_names if table[name].null_count < len(table)])
    stored = [nulls | row for row in rows_of(filled)]
    upgraded = upgraded_rows(stored, directory, stored_command(table))
    pairs = zip(stored, upgraded, strict=True)
    for name in {name for old, new in pairs for name in nulls if new[name] != old[name]}:
        column = pa.array([row[name] for row in upgraded], POINTS.field(name).type)
        others = table.select([other for other in table.column_names if other != name])
        table = others.append_column(POINTS.field(name), column)
    return table


def _is_run_folder(folder: Path) -> bool:
    return any((folder / name).exists() for name in _RUN_FILES)


def _folders(text: str) -> list[Path]:
    path = Path(text).expanduser()
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise UsageError(f"{text} is not a results directory: there is no such path.")
    folders = []
    for match in (match.parent if match.name == _POINTS else match for match in matches):
        if match.name == "superseded" and not path.exists():
            continue  # it is part of its run, unless the user names it
        if not _is_run_folder(match) and any(match.glob(f"*/{_POINTS}")):
            folders += sorted(filter(Path.is_dir, match.glob("[!.]*")))
        elif match.is_dir() or len(matches) == 1:
            folders.append(match)
    return folders


def _names(directories: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them all apart."""
    for length in range(1, max(len(path.parts) for path in directories) + 1):
        names = [Path(*path.parts[-length:]).as_posix() for path in directories]
        if len(set(names)) == len(names):
            break
    return names


def _start(directory: Path, starts: Iterable[datetime | None]) -> datetime:
    """When its first point began. If none did, the time is that of its other rows, or else of its files."""
    return min(filter(None, starts), default=None) or _recorded_start(directory) or _first_written(directory)


def _recorded_start(directory: Path) -> datetime | None:
    for name in (_POINTS, "boots.parquet", "evals.parquet"):
        with suppress(UsageError):
            starts = read_table(directory / name, ["started_at"]).to_pydict().get("started_at", [])
            if first := min(filter(None, starts), default=None):
                return cast(datetime, first)
    with suppress(UsageError, OSError):
        return min(
            filter(None, (row.get("started_at") for _, row in read_journal(directory / _JOURNAL))),
            default=None,
        )
    return None


def _first_written(directory: Path) -> datetime:
    files = [directory / name for name in _RUN_FILES]
    return datetime.fromtimestamp(min(file.stat().st_mtime for file in files if file.exists()), UTC)


def _began_after(directory: Path, runs: Sequence[Run]) -> bool:
    """A copy gives files new times, so those are compared only with the times of the other runs' files."""
    if start := _recorded_start(directory):
        return start >= runs[-1].started_at
    return _first_written(directory) >= max(_first_written(run.results.directory) for run in runs)
