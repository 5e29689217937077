"""A results directory, opened for reading, and which rows are the newest at their places in the grid."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from sweep.analysis.divergence import MAX_DRIFT
from sweep.analysis.statistics import SINGLE_RUN_THRESHOLD
from sweep.columns import AnswerRow, BootRow, EvalRow, PointRow, SampleRow
from sweep.columns.bisection import BisectionOutcome
from sweep.columns.schema import ANSWERS, BOOTS, EVALS, POINTS, SAMPLES
from sweep.columns.tuning import TuningOutcome
from sweep.core.errors import UsageError
from sweep.store.files import Row, read_table, rows_of
from sweep.store.upgrade import run_without_secrets, stored_command, upgraded_rows

Place = tuple[str, int, str]  # a cell or a series, a repeat, an arm


@dataclass(frozen=True)
class RunInfo:
    """What a report needs beside the rows. It is kept in the metadata of `points.parquet`."""

    experiment: str
    command: list[str]  # the command that repeats the run, with secrets hidden
    arms: list[str]  # the first is the baseline
    unfinished_points: int = 0
    unfinished_checks: int = 0
    deciding_metrics: list[str] = field(default_factory=lambda: ["output_throughput"])
    margin: float = 0.01  # a relative change this small counts as equivalent
    limits: dict[str, float] = field(default_factory=dict)  # metric -> its highest allowed value
    gpu_hour_price: dict[str, float] = field(default_factory=dict)  # GPU type -> price
    demand_request_rate: float | None = None
    tuning: TuningOutcome | None = None
    threshold: float = SINGLE_RUN_THRESHOLD  # a loss beyond this fails the gate, even if it is not proven
    max_repeats: int | None = None  # set if the run had repeats=auto
    bisection: BisectionOutcome | None = None
    max_drift: float = MAX_DRIFT


@dataclass(frozen=True)
class Results:
    """A run's current rows. Each row is a dict with every column of its table."""

    directory: Path
    run: RunInfo
    points: list[PointRow]
    evals: list[EvalRow]
    boots: list[BootRow]
    profiled: list[PointRow] = field(default_factory=list)  # apart from `points`, as a profiler slowed them

    @classmethod
    def open(cls, directory: Path | str) -> "Results":
        directory = Path(directory)
        if not (directory / "points.parquet").exists():
            raise UsageError(f"{directory} is not a results directory: it has no points.parquet.")
        points = read_table(directory / "points.parquet")
        command = stored_command(points)
        rows = _complete(points, POINTS, directory, command)
        if (run := run_info_of(points)) is None:
            return cls._superseded(directory, [row for row in rows if not row["profiled"]])
        evals = _rows(directory / "evals.parquet", EVALS, command)
        boots = _rows(directory / "boots.parquet", BOOTS, command)
        if kinds := {row["simulated"] for row in (*rows, *evals)}:  # a rehearsal may have left its boots
            boots = [boot for boot in boots if boot["simulated"] in kinds]
        measured, profiled = [r for r in rows if not r["profiled"]], [r for r in rows if r["profiled"]]
        return cls(directory, run, measured, evals, boots, profiled)

    @classmethod
    def _superseded(cls, directory: Path, rows: list[Any]) -> "Results":
        """A `superseded/` folder may hold the rows of many runs. It stands for the newest at each place."""
        points: list[Any] = newest_in_each_place(r for r in rows if r["simulated"] == rows[-1]["simulated"])
        evals: list[Any] = newest_in_each_place(_rows(directory / "evals.parquet", EVALS))
        arms = list(dict.fromkeys(arm for row in (*points, *evals) for arm in row["arms"]))
        run = RunInfo(points[-1]["experiment"] if points else directory.name, command=[], arms=arms)
        return cls(directory, run, points, evals, boots=[])

    @property
    def all_points(self) -> list[PointRow]:
        """The measured points, and then the profiled ones."""
        return [*self.points, *self.profiled]

    @property
    def simulated(self) -> bool:
        return any(row["simulated"] for row in (*self.points, *self.evals, *self.boots))

    def with_max_drift(self, max_drift: float | None) -> "Results":
        """As if the run had been given this limit. None leaves it its own."""
        return self if max_drift is None else replace(self, run=replace(self.run, max_drift=max_drift))

    def requests(self, point: PointRow, columns: list[str] | None = None) -> pa.Table:
        return read_table(self.directory / "requests" / f"{point['row_id']}.parquet", columns)

    def samples(self, point: PointRow) -> list[SampleRow]:
        """What the workers were doing during a point. There are none if the server has no /metrics."""
        return _rows(self.directory / "samples" / f"{point['row_id']}.parquet", SAMPLES)

    def answers(self, check: EvalRow) -> list[AnswerRow]:
        """An eval's answers. There are none if it never reached its server."""
        return _rows(self.directory / "answers" / f"{check['row_id']}.parquet", ANSWERS)


def run_info_of(points: pa.Table) -> RunInfo | None:
    """The tables in `superseded/` have none."""
    if b"run" not in points.schema.metadata:
        return None
    stored = run_without_secrets(json.loads(points.schema.metadata[b"run"]))
    return RunInfo(**{item.name: stored[item.name] for item in fields(RunInfo) if item.name in stored})


def _rows(path: Path, schema: pa.Schema, run_command: Sequence[str] = ()) -> list[Any]:
    return _complete(read_table(path), schema, path.parent, run_command) if path.exists() else []


def _complete(table: pa.Table, schema: pa.Schema, folder: Path, run_command: Sequence[str]) -> list[Any]:
    """The table's rows, with None in the columns that were added after it was written."""
    nulls = dict.fromkeys(schema.names)
    return upgraded_rows([nulls | row for row in rows_of(table)], folder, run_command)


class _Setups:
    """Keeps a curve, and the repeats of a point, from mixing two recipes, engine builds, endpoints or loads.

    The first row that is admitted decides the setup, and a later row with another one is refused.
    """

    def __init__(self) -> None:
        self._decided: dict[object, object] = {}

    def admit(self, row: Row) -> bool:
        claims: dict[object, object] = {}
        for arm in row["arms"]:
            curve = (row.get("series_id") or row["cell_id"], row.get("grid_row"), arm)
            claims[curve, "recipe"] = row.get("recipe_family_id")
            claims[curve, "build"] = row.get("engine_build")
            claims[curve, "endpoint"] = row.get("endpoint_id")
            claims[row["cell_id"], arm] = (row["recipe_id"], row.get("load"))
        known = {key: claim for key, claim in claims.items() if claim is not None}
        if any(self._decided.get(key, claim) != claim for key, claim in known.items()):
            return False
        self._decided |= known
        return True


def newest_in_each_place(
    rows: Iterable[Row], taken: Iterable[Place] = (), planned: Iterable[Row] = ()
) -> list[Row]:
    """The rows that nothing later has replaced, oldest first.

    A row is replaced by a later one at the same place in the grid, or by one that measured its curve
    with another setup.
    """
    seen: set[object] = set(taken)
    setups, newest = _Setups(), []
    for row in planned:
        setups.admit(row)
    for row in reversed(list(rows)):
        names = (row["cell_id"], row.get("series_id"))
        places = [(name, row["repeat"], arm) for name in names for arm in row["arms"]]
        identity = row.get("point_id") or row["check_id"]
        if identity not in seen and seen.isdisjoint(places) and setups.admit(row):
            seen.update([identity, *places[: len(row["arms"])]])
            newest.append(row)
    return newest[::-1]
