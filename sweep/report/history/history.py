"""Several runs, read from their folders and judged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sweep.analysis.gate import Finding, Kind
from sweep.analysis.trend import Trend, find_trend
from sweep.analysis.verdicts import Side
from sweep.columns import AnswerRow, EvalRow
from sweep.core.errors import UsageError
from sweep.store.results import Results
from sweep.store.runs import DamagedRun, Found, Run, criteria_of, open_runs, side_of


@dataclass(frozen=True)
class History:
    runs: list[Run]  # oldest first; each row has the name of its run
    damaged: list[DamagedRun]
    trend: Trend
    notes: list[str]  # about the folders and files that were passed over

    @property
    def findings(self) -> list[Finding]:
        """Why the newest run does not pass."""
        unread = [run for run in self.damaged if run.is_newest]
        lost = [Finding(Kind.DAMAGED, f"The newest run, {run.name}, cannot be read.") for run in unread]
        return [*lost, *self.trend.findings]


def read_history(found: Found, metrics: Sequence[str] = (), margin: float | None = None) -> History:
    """`metrics` and `margin` replace those of the newest run."""
    opened, damaged = open_runs(found)
    runs = [_labelled(run, is_newest=run is opened[-1]) for run in opened]
    notes = [*found.notes, *(run.note for run in damaged)]
    criteria = criteria_of(runs[-1].results.run, metrics, margin)
    return History(runs, damaged, find_trend([_side(run, notes) for run in runs], criteria), notes)


def _labelled(run: Run, is_newest: bool) -> Run:
    """Gives each row the name of its run, and the whole path of its log.

    Runs may be copies of each other, so older rows get ids of their own. The newest run keeps its ids,
    because they name its files.
    """
    old = run.results
    prefix, folder = "" if is_newest else f"{run.name}/", old.directory.absolute()

    def label(row: Any) -> Any:
        log = row["log"] and f"{folder}/{row['log']}"
        return row | {"run": run.name, "row_id": prefix + row["row_id"], "log": log}

    tables = (list(map(label, rows)) for rows in (old.points, old.evals, old.boots))
    return replace(run, results=Results(old.directory, old.run, *tables))


def _side(run: Run, notes: list[str]) -> Side:
    """Adds to `notes` whenever a file of answers turns out to be damaged."""
    read: dict[str, Sequence[AnswerRow]] = {}

    def answers(row: EvalRow) -> Sequence[AnswerRow]:
        stored: Any = {**row, "row_id": row["row_id"].removeprefix(f"{run.name}/")}
        if row["row_id"] not in read:
            try:
                read[row["row_id"]] = run.results.answers(stored)
            except UsageError as error:
                read[row["row_id"]] = []
                notes.append(f"An eval of {run.name} was left out. {error}")
        return read[row["row_id"]]

    return replace(side_of(run.results, run.name), answers=answers)
