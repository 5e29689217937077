"""A `History` in sentences, in tables and as JSON."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from sweep.analysis.failures import failures_among
from sweep.analysis.gate import Kind
from sweep.analysis.names import Names, joined
from sweep.analysis.rows import distinct, failed, succeeded
from sweep.analysis.statistics import SINGLE_RUN_THRESHOLD
from sweep.analysis.steps import ENOUGH_RUNS
from sweep.analysis.trend import Change, Track, Trend
from sweep.analysis.validity import is_spoiled, valid_rows
from sweep.columns import EvalRow, PointRow
from sweep.columns.meaning import title_of
from sweep.core.words import counted, some
from sweep.report.document import Alert, Code, Document, Numeric, ReportSection, Table
from sweep.report.formatting import percent, rounded
from sweep.report.history.history import History
from sweep.report.sections.differences import differences
from sweep.report.sections.findings import finding_json, findings_section, subject_of
from sweep.store.runs import Run

_BARS = "▁▂▃▄▅▆▇█"
_MAX_BARS = 30
_RUN_COLUMNS = {
    "GPU type": "hardware",
    "Engine": "engine",
    "Version": "engine_version",
    "Image": "image",
    "Nodes": "node",
}


def names_over(runs: Sequence[Run]) -> Names:
    points = [row for run in reversed(runs) for row in run.results.points]
    return Names(points, [row for run in runs for row in run.results.evals])


def track_name(track: Track, names: Names) -> str:
    return joined(names.point(track.rows), track.arm)


def describe_trend(history: History, names: Names) -> Document:
    runs = history.runs
    return Document(
        title=f"Trend: {title_of_runs(runs)}",
        runs=[run.results for run in runs],
        summary=[*trend_lines(history, names), names.in_common],
        sections=[gate_section(history, names), changes_over_time(history.trend, names), runs_section(runs)],
        boots=[],
        reruns={},
    )


def title_of_runs(runs: Sequence[Run]) -> str:
    return f"{some(distinct(run.results.run.experiment for run in runs))}, {counted(len(runs), 'run')}"


def trend_lines(history: History, names: Names) -> list[str]:
    """The first line is the answer."""
    trend = history.trend
    lines = [_answer(history, names)]
    if history.findings and any(change.step.lasted for change in trend.changes):
        lines.append(_why_it_does_not_pass(history, names))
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
        return _why_it_does_not_pass(history, names)
    if not trend.followed:
        return "No point was measured in more than one run, so there is no trend."
    metrics = ", ".join(distinct(title_of(track.metric) for track in trend.followed))
    span = f"{counted(len(runs), 'run')}, from {runs[0].name} to {runs[-1].name}"
    return f"No lasting change in {metrics} was found over {span}."


def _why_it_does_not_pass(history: History, names: Names) -> str:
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
            "Failed": Numeric(len(failed(failures_among(run.results.points)))),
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
