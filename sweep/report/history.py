"""Several runs together: how they are read and judged, and what changed, in sentences, tables and JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from sweep.analysis.gate import Finding, Kind
from sweep.analysis.limits import Capacity, failures_among
from sweep.analysis.names import Names, joined
from sweep.analysis.rows import distinct, failed, run_of, succeeded
from sweep.analysis.statistics import SINGLE_RUN_THRESHOLD
from sweep.analysis.steps import ENOUGH_RUNS
from sweep.analysis.trend import Change, Track, Trend, find_trend
from sweep.analysis.validity import is_spoiled, valid_rows
from sweep.analysis.verdicts import Side
from sweep.columns import AnswerRow, EvalRow, PointRow
from sweep.columns.meaning import title_of
from sweep.core.errors import UsageError
from sweep.core.words import counted, some
from sweep.report.bisection import command_between
from sweep.report.document import Alert, Code, Numeric, ReportSection, Table
from sweep.report.formatting import percent, rounded
from sweep.report.sections.changes import differences, finding_json, findings_section, subject_of
from sweep.store.results import Results
from sweep.store.runs import DamagedRun, Found, Run, criteria_of, open_runs, side_of

_BARS = "▁▂▃▄▅▆▇█"
_MAX_BARS = 30
_RUN_COLUMNS = {
    "GPU type": "hardware",
    "Engine": "engine",
    "Version": "engine_version",
    "Image": "image",
    "Nodes": "node",
}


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


def read_history(
    found: Found, metrics: Sequence[str] = (), margin: float | None = None, max_drift: float | None = None
) -> History:
    """`metrics`, `margin` and `max_drift` replace those of the newest run."""
    every_run, damaged = open_runs(found)
    opened = [run for run in every_run if not run.results.run.bisection] or every_run
    runs = [_labelled(run, is_newest=run is opened[-1]) for run in opened]
    notes = [*found.notes, *(run.note for run in damaged)]
    notes += [f"{run.name} was left out, as it is a bisection." for run in every_run if run not in opened]
    criteria = criteria_of(runs[-1].results.with_max_drift(max_drift).run, metrics, margin)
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

    tables = (list(map(label, rows)) for rows in (old.points, old.evals, old.boots, old.profiled))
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


def combined(runs: Sequence[Run]) -> Results:
    """The rows of all the runs, newest first. The limits and the directory are those of the newest."""
    each = [run.results for run in reversed(runs)]
    arms = distinct(arm for results in each for arm in results.run.arms)
    prices = {gpu_type: price for run in runs for gpu_type, price in run.results.run.gpu_hour_price.items()}
    return Results(
        each[0].directory,
        replace(each[0].run, arms=arms, gpu_hour_price=prices, tuning=None),
        [row for results in each for row in results.points],
        [row for results in each for row in results.evals],
        [row for results in each for row in results.boots],
    )


def names_over(runs: Sequence[Run]) -> Names:
    points = [row for run in reversed(runs) for row in run.results.points]
    return Names(points, [row for run in runs for row in run.results.evals])


def track_name(track: Track, names: Names) -> str:
    return joined(names.point(track.rows), track.arm)


def trend_lines(history: History, names: Names) -> list[str]:
    """The first line is the answer."""
    trend = history.trend
    lines = [_answer(history, names)]
    if history.findings and any(change.step.lasted for change in trend.changes):
        lines.append(_findings_line(history, names))
    if lone := distinct(change.first.run for change in trend.changes if not change.step.lasted):
        lines.append(f"A point departed for one run only, and then came back, in {some(lone)}.")
    if spoiled := [run.name for run in history.runs if any(map(is_spoiled, run.results.points))]:
        lines.append(Alert(f"Invalid rows are left out of the history. There are some in {some(spoiled)}."))
    if short := sum(len(track.readings) < ENOUGH_RUNS for track in trend.followed):
        lines.append(
            f"{short:,} of {len(trend.followed):,} series have fewer than {ENOUGH_RUNS} runs, which is too "
            f"few to learn their noise from. In those, a change must exceed {SINGLE_RUN_THRESHOLD:.0%}."
        )
    return lines + list(map(Alert, history.notes))


def _answer(history: History, names: Names) -> str:
    trend, runs = history.trend, history.runs
    if lasting := [change for change in trend.changes if change.step.lasted]:
        return _first_change(lasting, runs, names)
    if history.findings:
        return _findings_line(history, names)
    if not trend.followed:
        return "No point was measured in more than one run, so there is no trend."
    metrics = ", ".join(distinct(title_of(track.metric) for track in trend.followed))
    span = f"{counted(len(runs), 'run')}, from {runs[0].name} to {runs[-1].name}"
    return f"No lasting change in {metrics} was found over {span}."


def _findings_line(history: History, names: Names) -> str:
    first, *others = history.findings
    if first.kind is Kind.DAMAGED:
        return Alert(first.reason)
    verb = (
        "has a regression" if first.is_regression else "does not show that it is as good as the earlier ones"
    )
    sentences = [f"The newest run, {history.runs[-1].name}, {verb}."]
    sentences.append(f"At {subject_of(first, names)}: {first.reason}" if first.match else first.reason)
    if others:
        sentences.append(f"It has {counted(len(others), 'more finding')}.")
    return Alert(" ".join(sentences))


def _first_change(lasting: Sequence[Change], runs: Sequence[Run], names: Names) -> str:
    largest, *others = (change for change in lasting if change.first.run == lasting[0].first.run)
    run, step, track = next(run for run in runs if run.name == largest.first.run), largest.step, largest.track
    before, after = rounded(math.exp(step.before)), rounded(math.exp(step.after))
    size = f"by {abs(largest.relative):.1%}"
    if largest.is_drift:
        what = f"The first change is a drift, from {largest.previous.run} to {largest.last.run}"
        size += " in all"
    else:
        what = f"The first change came in {run.name} ({_when(run)})"
    sentences = [
        f"{what}: {title_of(track.metric)} {'rose' if largest.relative > 0 else 'fell'} {size} at "
        f"{track_name(track, names)}, from {before} to {after}."
    ]
    if others:
        sentences.append(f"That run has {counted(len(others), 'smaller change')} too.")
    differed = some([f"{name} ({old} → {new})" for name, old, new in _differences(largest)])
    sentences.append(
        f"What differed from {largest.previous.run}: "
        f"{differed or 'nothing in the image, versions, flags, load or node'}."
    )
    if later := distinct(change.first.run for change in lasting if change.first.run != run.name):
        sentences.append(f"There were later changes in {some(later)}.")
    return Alert(" ".join(sentences)) if largest.worse else " ".join(sentences)


def bisect_command(history: History) -> list[str] | None:
    """For the first regression that came with another commit or image."""
    changes = (change for change in history.trend.changes if change.worse and change.step.lasted)
    ends: list[tuple[Any, Any, list[str]]] = [
        (change.previous.rows[0], change.last.rows[0], distinct([change.track.metric])) for change in changes
    ]
    runs = {run.name: run.results.run for run in history.runs}
    for finding in history.findings:
        if not (finding.is_regression and finding.match and finding.match.two_sided):
            continue
        before: list[Any] = list(finding.match.baseline)
        bad = finding.match.candidate[0]
        metrics = distinct([finding.metric]) if finding.kind is Kind.SLOWER else []
        if finding.kind is Kind.LOWER_CAPACITY:  # a light load shows nothing, and throughput alone may not
            run = runs[run_of(bad)]
            before = Capacity(before, run.limits).highest or before
            metrics = distinct([*run.deciding_metrics, *run.limits])
        ends.append((before[0], bad, metrics))
    commands = (command_between(good, bad, runs[run_of(bad)], metrics) for good, bad, metrics in ends)
    return next(filter(None, commands), None)


def gate_section(history: History, names: Names) -> ReportSection:
    with_arm = any(len(run.results.run.arms) > 1 for run in history.runs)
    return findings_section("Why the newest run does not pass", history.findings, names, with_arm)


def changes_over_time(trend: Trend, names: Names) -> ReportSection:
    records = [
        {
            "Run": f"{change.previous.run} to {change.last.run}" if change.is_drift else change.first.run,
            "Point": track_name(change.track, names),
            "Metric": title_of(change.track.metric),
            "Before": Numeric(rounded(math.exp(change.step.before))),
            "After": Numeric(rounded(math.exp(change.step.after))),
            "Change": Numeric(percent(change.relative)),
            "Noise": Numeric(f"{change.step.noise:.1%}") if change.step.noise else None,
            "Outcome": _outcome(change),
            "History": Code(_sparkline(change.track)),
            "What differed": "; ".join(f"{name}: {old} → {new}" for name, old, new in _differences(change)),
        }
        for change in trend.changes
    ]
    note = (
        "Before and After are means over the runs at each level, or the ends of a drift. "
        "Noise is the spread from run to run."
    )
    about = [change.first.rows for change in trend.changes]
    return ReportSection("What changed", [note], [Table.of("", records, about=about)])


def runs_section(runs: Sequence[Run]) -> ReportSection:
    records = [
        {
            "Run": run.name,
            "Started": _when(run),
            "Measured": Numeric(len(valid_rows(run.results.points))),
            "Invalid": Numeric(invalid) if (invalid := sum(map(is_spoiled, run.results.points))) else None,
            "Failed": Numeric(len(failed(failures_among(run.results.all_points)))),
            **{
                title: some(distinct(str(row.get(column) or "") for row in run.results.points))
                for title, column in _RUN_COLUMNS.items()
            },
            "Note": "unfinished"
            if run.results.run.unfinished_points or run.results.run.unfinished_checks
            else None,
        }
        for run in runs
    ]
    return ReportSection("Runs", tables=[Table.of("", records, about=[run.results.points for run in runs])])


def trend_json(history: History, names: Names) -> dict[str, Any]:
    trend = history.trend

    def subject(track: Track) -> dict[str, Any]:
        ids = {"cell_id": track.rows[0]["cell_id"], "arm": track.arm or track.rows[0]["arm"]}
        return {"point": track_name(track, names), **ids, "metric": track.metric}

    return {
        "answer": str(_answer(history, names)),
        "regressed": bool(history.findings),
        "findings": [finding_json(finding, names) for finding in history.findings],
        "simulated": any(run.results.simulated for run in history.runs),
        "first_change": next((c.first.run for c in trend.changes if c.step.lasted), None),
        "bisect_command": bisect_command(history),
        "runs": [
            {"run": run.name, "path": str(run.results.directory), "started_at": run.started_at.isoformat()}
            for run in history.runs
        ],
        "changes": [
            {
                "kind": "drift" if change.is_drift else "step",
                "run": change.first.run,
                "previous_run": change.previous.run,
                "last_run": change.last.run,
                **subject(change.track),
                "before": math.exp(change.step.before),
                "after": math.exp(change.step.after),
                "change": change.relative,
                "noise": change.step.noise,
                "outcome": _outcome(change),
                "differences": {name: [old, new] for name, old, new in _differences(change)},
            }
            for change in trend.changes
        ],
        "new_failures": [
            {"point": names.point_or_eval(row), "status": row["status"]} for row in _new_failures(history)
        ],
        "series": [
            subject(track) | {"values": {reading.run: reading.value for reading in track.readings}}
            for track in trend.tracks
        ],
        "damaged": [{"run": run.name, "cause": run.cause} for run in history.damaged],
        "notes": history.notes,
    }


def _new_failures(history: History) -> list[PointRow | EvalRow]:
    """The newest run's rows that failed, where an earlier run's had worked."""
    matches = [one.match for one in history.findings if one.match and one.kind in (Kind.FAILS, Kind.INVALID)]
    rows = (row for match in matches if succeeded(match.baseline) for row in failed(match.candidate))
    return list({row["row_id"]: row for row in rows}.values())


def _differences(change: Change) -> list[tuple[str, str, str]]:
    return differences(change.previous.rows, change.last.rows, also=("node",))


def _outcome(change: Change) -> str:
    direction = "worse" if change.worse else "better"
    if not change.step.lasted:
        return f"{direction} for one run"
    if change.is_drift:
        direction = f"a drift for the {direction}"
    return direction if change.step.stands else f"{direction}, since undone"


def _sparkline(track: Track) -> str:
    values = [reading.value for reading in track.readings]
    means = [fmean(part) for part in np.array_split(values, min(len(values), _MAX_BARS))]
    low, span = min(means), max(means) - min(means) or 1
    return "".join(_BARS[round((mean - low) / span * (len(_BARS) - 1))] for mean in means)


def _when(run: Run) -> str:
    return f"{run.started_at:%F %H:%M} UTC"
