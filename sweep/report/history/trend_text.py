"""A `Trend` in sentences, in tables and as JSON."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from sweep.analysis.names import Names, joined
from sweep.analysis.rows import distinct, succeeded
from sweep.analysis.statistics import SINGLE_RUN_THRESHOLD
from sweep.analysis.steps import ENOUGH_RUNS
from sweep.metrics import title_of
from sweep.report.document import Code, Document, Numeric, ReportSection, Table
from sweep.report.formatting import percent, rounded
from sweep.report.history.trend import Change, Track, Trend
from sweep.report.sections.differences import differences
from sweep.store.failures import failures_among
from sweep.store.runs import Run
from sweep.words import counted, some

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


def describe_trend(trend: Trend, names: Names) -> Document:
    return Document(
        title=f"Trend: {title_of_runs(trend.runs)}",
        simulated=any(run.results.simulated for run in trend.runs),
        summary=[*trend_lines(trend, names), names.in_common],
        sections=[changes_over_time(trend, names), runs_section(trend.runs)],
        boots=[],
        reruns={},
    )


def title_of_runs(runs: Sequence[Run]) -> str:
    return f"{some(distinct(run.results.run.experiment for run in runs))}, {counted(len(runs), 'run')}"


def trend_lines(trend: Trend, names: Names) -> list[str]:
    """The first line is the answer."""
    lines, newest = [_answer(trend, names)], trend.runs[-1]
    if regressions := [change for change in trend.changes if change.is_regression]:
        points = counted(len({track_name(change.track, names) for change in regressions}), "point")
        since = some(distinct(change.first.run.name for change in regressions))
        lines.append(f"⚠ Still worse when last measured: {points}, since {since}.")
    if failed := distinct(map(names.point_or_eval, trend.new_failures)):
        lines.append(f"⚠ Failed in the newest run, {newest.name}, after working before: {some(failed)}.")
    if not (newest.results.points or newest.results.evals):
        lines.append(f"⚠ The newest run, {newest.name}, measured nothing.")
    if lone := distinct(change.first.run.name for change in trend.changes if not change.step.lasted):
        lines.append(f"A point departed for one run only, and then came back, in {some(lone)}.")
    if short := sum(len(track.readings) < ENOUGH_RUNS for track in trend.followed):
        lines.append(
            f"{short:,} of {len(trend.followed):,} series have fewer than {ENOUGH_RUNS} runs, which is too "
            f"few to learn their noise from. In those, a change must exceed {SINGLE_RUN_THRESHOLD:.0%}."
        )
    return lines + [f"⚠ {note}" for note in trend.notes]


def _answer(trend: Trend, names: Names) -> str:
    lasting = [change for change in trend.changes if change.step.lasted]
    if not trend.followed:
        return "No point was measured in more than one run, so there is no trend."
    if not lasting:
        metrics = ", ".join(distinct(title_of(track.metric) for track in trend.followed))
        span = f"{counted(len(trend.runs), 'run')}, from {trend.runs[0].name} to {trend.runs[-1].name}"
        if trend.regressed:
            return f"⚠ The newest run failed in whole or in part. Otherwise, {metrics} held over {span}."
        return f"No lasting change in {metrics} was found over {span}."
    largest, *others = (change for change in lasting if change.first.run is lasting[0].first.run)
    run, step = largest.first.run, largest.step
    differed = [f"{name} ({old} → {new})" for name, old, new in _differences(largest)]
    later = distinct(change.first.run.name for change in lasting if change.first.run is not run)
    sentences = [
        f"{'⚠ ' * largest.worse}The first change came in {run.name} ({_when(run)}): "
        f"{title_of(largest.track.metric)} {'rose' if largest.relative > 0 else 'fell'} by "
        f"{abs(largest.relative):.1%} at {track_name(largest.track, names)}, from "
        f"{rounded(math.exp(step.before))} to {rounded(math.exp(step.after))}.",
        others and f"That run has {counted(len(others), 'smaller change')} too.",
        f"What differed from {largest.previous.run.name}: "
        f"{some(differed) or 'nothing in the image, versions, flags, load or node'}.",
        later and f"There were later changes in {some(later)}.",
    ]
    return " ".join(sentence for sentence in sentences if sentence)


def changes_over_time(trend: Trend, names: Names) -> ReportSection:
    records = [
        {
            "Run": change.first.run.name,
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
    note = "Before and After are means over the runs at each level. Noise is the spread from run to run."
    about = [change.first.rows for change in trend.changes]
    return ReportSection("What changed", [note], [Table.of("", records, about=about)])


def runs_section(runs: Sequence[Run]) -> ReportSection:
    records = [
        {
            "Run": run.name,
            "Started": _when(run),
            "Measured": Numeric(len(succeeded(run.results.points))),
            "Failed": Numeric(len(failures_among(run.results.points))),
            **{
                title: some(distinct(str(row.get(column) or "") for row in run.results.points))
                for title, column in _RUN_COLUMNS.items()
            },
            "Note": "unfinished" if run.results.run.unfinished_points else None,
        }
        for run in runs
    ]
    return ReportSection("Runs", tables=[Table.of("", records, about=[run.results.points for run in runs])])


def trend_json(trend: Trend, names: Names) -> dict[str, Any]:
    def subject(track: Track) -> dict[str, Any]:
        ids = {"cell_id": track.rows[0]["cell_id"], "arm": track.arm or track.rows[0]["arm"]}
        return {"point": track_name(track, names), **ids, "metric": track.metric}

    return {
        "answer": _answer(trend, names).removeprefix("⚠ "),
        "regressed": trend.regressed,
        "simulated": any(run.results.simulated for run in trend.runs),
        "first_change": next((c.first.run.name for c in trend.changes if c.step.lasted), None),
        "runs": [
            {"run": run.name, "path": str(run.results.directory), "started_at": run.started_at.isoformat()}
            for run in trend.runs
        ],
        "changes": [
            {
                "run": change.first.run.name,
                "previous_run": change.previous.run.name,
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
            {"point": names.point_or_eval(row), "status": row["status"]} for row in trend.new_failures
        ],
        "series": [
            subject(track) | {"values": {reading.run.name: reading.value for reading in track.readings}}
            for track in trend.tracks
        ],
        "notes": list(trend.notes),
    }


def _differences(change: Change) -> list[tuple[str, str, str]]:
    return differences(change.previous.rows, change.first.rows, also=("node",))


def _outcome(change: Change) -> str:
    direction = "worse" if change.worse else "better"
    if not change.step.lasted:
        return f"{direction} for one run"
    return direction if change.step.stands else f"{direction}, since undone"


def _sparkline(track: Track) -> str:
    values = [reading.value for reading in track.readings]
    means = [fmean(part) for part in np.array_split(values, min(len(values), _MAX_BARS))]
    low, span = min(means), max(means) - min(means) or 1
    return "".join(_BARS[round((mean - low) / span * (len(_BARS) - 1))] for mean in means)


def _when(run: Run) -> str:
    return f"{run.started_at:%F %H:%M} UTC"
