"""Finds several results directories, names them, and reads them in the order in which they ran."""

import glob
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from sweep.errors import UsageError
from sweep.store.files import read_table
from sweep.store.results import Results
from sweep.store.schema import POINTS

PathOrGlob = str | os.PathLike[str]
_POINTS = "points.parquet"
_RUN = pa.field("run", pa.string(), metadata={"description": "The name of the run's directory."})


@dataclass(frozen=True)
class Run:
    name: str
    started_at: datetime
    results: Results


@dataclass(frozen=True)
class Found:
    directories: dict[str, Path]  # by the run's name
    notes: list[str]  # about the folders that were passed over


def find_runs(paths: Iterable[PathOrGlob]) -> Found:
    """A night that never saved a table is passed over with a note. A path that matches nothing is refused."""
    folders: dict[Path, Path] = {}
    for path in paths:
        for folder in _folders(os.fspath(path)):
            folders.setdefault(folder.resolve(), folder)  # a link such as `latest` is no second run
    runs = {real: folder for real, folder in folders.items() if (folder / _POINTS).exists()}
    empty = [folder for real, folder in folders.items() if real not in runs]
    if not runs:
        given = empty[0] if empty else "The path"
        raise UsageError(f"{given} is not a results directory: it has no {_POINTS}.")
    notes = [f"{folder} was left out, because it has no {_POINTS}." for folder in empty]
    return Found(dict(zip(_names(list(runs)), runs.values(), strict=True)), notes)


def open_runs(found: Found) -> list[Run]:
    """Oldest first. Simulated and real runs are refused together."""
    runs = []
    for name, directory in found.directories.items():
        results = Results.open(directory)
        runs.append(Run(name, _start(directory, (row["started_at"] for row in results.points)), results))
    kinds = {run.results.simulated: run.results.directory for run in runs if run.results.points}
    if len(kinds) > 1:
        raise UsageError(f"{kinds[True]} is simulated and {kinds[False]} is not, so they cannot be compared.")
    return sorted(runs, key=lambda run: (run.started_at, run.name))


def points_of_runs(paths: Iterable[PathOrGlob]) -> pa.Table:
    """A column that a run's release did not have is null in its rows."""
    found, tables = find_runs(paths), {}
    for note in found.notes:
        warnings.warn(note, stacklevel=3)
    for name, directory in found.directories.items():
        table = read_table(directory / _POINTS)
        start = _start(directory, [pc.min(table["started_at"]).as_py()])
        tables[start, name] = table.add_column(0, _RUN, pa.repeat(name, len(table)))
    every_column = POINTS.insert(0, _RUN).empty_table()
    return pa.concat_tables([every_column, *map(tables.get, sorted(tables))], promote_options="default")


def _folders(text: str) -> list[Path]:
    path = Path(text).expanduser()
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise UsageError(f"{text} is not a results directory: there is no such path.")
    folders = []
    for match in (match.parent if match.name == _POINTS else match for match in matches):
        if match.name == "superseded" and not path.exists():
            continue  # it is part of its run, unless the user names it
        if not (match / _POINTS).exists() and any(match.glob(f"*/{_POINTS}")):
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
    """When its first point began. If none did, the time is that of its first boot, or else of its table."""
    if first := min(filter(None, starts), default=None):
        return first
    boots = directory / "boots.parquet"
    booted: datetime | None = pc.min(read_table(boots)["started_at"]).as_py() if boots.exists() else None
    return booted or datetime.fromtimestamp((directory / _POINTS).stat().st_mtime, UTC)
