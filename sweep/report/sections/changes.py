"""What changed between two sides: the verdicts, the settings that differed, and the gate's findings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from sweep.analysis import settings
from sweep.analysis.gate import Finding
from sweep.analysis.names import Names, eval_name
from sweep.analysis.rows import gpus_of, grouped, succeeded
from sweep.analysis.statistics import (
    MAX_FURTHER_REPEATS,
    MIN_REPEATS,
    Standard,
    StoppingRule,
    Verdict,
    mcnemar,
)
from sweep.analysis.validity import valid_rows
from sweep.analysis.verdicts import AccuracyChange, DriftChange, Match, SpeedChange, Verdicts, dropped_share
from sweep.columns import EvalRow, PointRow
from sweep.columns.meaning import title_of
from sweep.core.words import counted
from sweep.report.document import Alert, Code, Numeric, Record, ReportSection, Table, note_of
from sweep.report.formatting import THIN_NOTE, any_thin, percent, shown, troubles
from sweep.report.sections.drift import DRIFT_NOTE, drift_json, drift_tables

_PAIRED = "Each repeat of an arm is compared with the same repeat of the baseline."
_NOT_PAIRED = (
    "A is the baseline and B the candidate. The runs were not paired, so anything else that changed "
    "between them, such as the node, is part of the difference."
)
_ONE_REPEAT = "One repeat does not show how much a result varies. For a verdict, set repeats to 2 or more."


def arm_titles(arms: Sequence[str]) -> dict[str, str]:
    return {arm: f"{arm} against {arms[0]}" for arm in arms[1:]}


def changes_section(
    verdicts: Verdicts, names: Names, titles: dict[str, str], *, paired: bool
) -> ReportSection:
    """`titles` says, for each candidate arm, what is compared with what."""
    standard = verdicts.standard
    speed = [change for change in verdicts.speed if not change.match.same_server]
    accuracy = [change for change in verdicts.accuracy if not change.match.same_server]
    tables = [
        Table.of(
            f"{title_of(metric)}: {titles[arm]}",
            [_speed_record(change, standard, names, paired) for change in changes],
            about=[change.match.rows for change in changes],
        )
        for (arm, metric), changes in grouped(speed, lambda c: (c.match.arm, c.metric)).items()
    ]
    tables += [
        Table.of(
            f"Accuracy, question by question: {titles[arm]}",
            [_accuracy_record(change, standard, names) for change in changes],
            about=[change.match.rows for change in changes],
        )
        for arm, changes in grouped(accuracy, lambda change: change.match.arm).items()
    ]
    tables += [*drift_tables(verdicts.drift, names, titles), _shared_servers(verdicts, names)]
    notes = [_PAIRED if paired else _NOT_PAIRED]
    if any(change.estimate for change in verdicts.speed):
        notes += _method_notes(standard)
    if any(any_thin(change.match.rows, change.metric) for change in speed):
        notes.append(THIN_NOTE)
    if any(change.drift for change in verdicts.drift):
        notes.append(DRIFT_NOTE)
    return ReportSection("Verdicts", notes, tables)


def _method_notes(standard: Standard) -> list[str]:
    notes = [
        "Each repeat counts as one sample.",
        f"The intervals are 95%, corrected for {counted(standard.comparisons, 'comparison')}.",
        f"A change is equivalent if its whole interval is within ±{standard.margin * 100:g}%.",
    ]
    if rule := standard.stopping:
        notes.append(
            f"With repeats=auto, the run could stop at any repeat from {MIN_REPEATS} to {rule.max_repeats}, "
            f"so the intervals are also corrected for {counted(rule.looks, 'look')}."
        )
    return notes


def tally(verdicts: Verdicts, titles: dict[str, str]) -> list[str]:
    """Counts the verdicts, in one line for each arm and metric."""
    found = [(c.match.arm, title_of(c.metric), c.verdict(verdicts.standard)) for c in verdicts.speed]
    found += [(c.match.arm, "Accuracy", c.verdict(verdicts.standard)) for c in verdicts.accuracy]
    found += [(c.match.arm, "Drift", c.verdict(verdicts.standard)) for c in verdicts.drift]
    lines = []
    for (arm, subject), group in grouped(found, lambda item: item[:2]).items():
        counts = Counter(verdict for _, _, verdict in group)
        parts = [f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict]]
        lines.append(f"{subject} ({titles[arm]}): {', '.join(parts)}.")
    if (threshold := verdicts.standard.threshold) is not None and any(c.repeats == 1 for c in verdicts.speed):
        lines.append(
            f"Points with one repeat have no interval, so they were judged against a threshold of "
            f"±{threshold * 100:g}%. For an interval, set repeats to 2 or more."
        )
    if verdicts.standard.stopping:
        return [*lines, *_stopping_lines(verdicts, verdicts.standard.stopping)]
    return [*lines, _ONE_REPEAT] if Verdict.ONE_REPEAT in verdicts.all() else lines


def _stopping_lines(verdicts: Verdicts, rule: StoppingRule) -> Iterator[str]:
    standard = verdicts.standard
    if any(c.estimate and c.verdict(standard) == Verdict.WITHIN_THRESHOLD for c in verdicts.speed):
        yield (
            f"Within the threshold means that a change of over {rule.threshold * 100:g}% is ruled out. "
            "To find a smaller one, lower verdict.threshold."
        )
    if any(change.is_open(standard) and change.repeats >= rule.max_repeats for change in verdicts.speed):
        yield f"The maximum of {rule.max_repeats} repeats was reached. To go on, raise verdict.max_repeats."


def _shared_servers(verdicts: Verdicts, names: Names) -> Table:
    """The servers that two arms share. In the main table they would bury the real differences."""
    shared = [change.match for change in verdicts.speed if change.match.same_server]
    servers = grouped(shared, lambda match: (names.series(match.rows), match.arm))
    records: list[Record] = [
        {"Server": series, "Arm": arm, "Verdict": Verdict.SAME_SERVER} for series, arm in servers
    ]
    about = [[row for match in matches for row in match.rows] for matches in servers.values()]
    return Table.of("Same server as the baseline, so nothing to compare", records, folded=True, about=about)


def _speed_record(change: SpeedChange, standard: Standard, names: Names, paired: bool) -> Record:
    verdict, estimate, match = change.verdict(standard), change.estimate, change.match
    interval = standard.interval(estimate) if estimate else ()
    notes = troubles(match.rows)
    for side, rows in (("baseline", match.baseline), ("candidate", match.candidate)):
        if share := dropped_share(valid_rows(rows)):
            notes.append(Alert(f"the {side} dropped {share:.1%} of its requests"))
    if change.other_work:
        notes.append(Alert(f"{', '.join(change.other_work)} differed"))
    if estimate and verdict == Verdict.INCONCLUSIVE:
        further = standard.further_repeats(estimate)
        amount = counted(further or MAX_FURTHER_REPEATS, "more repeat")
        notes.append(f"{'about' if further else 'over'} {amount} to settle")
    if paired and any(len(set(map(gpus_of, succeeded(pair)))) > 1 for pair in match.pairs()):
        notes.append(Alert("not on the same node and GPUs"))
    return {
        "Point": names.point(match.rows),
        "Baseline": Numeric(shown(change.baseline, match.baseline, change.metric)),
        "Candidate": Numeric(shown(change.candidate, match.candidate, change.metric)),
        "Change": Numeric(percent(change.relative)),
        "95% interval": Numeric(" to ".join(map(percent, interval))),
        "Repeats": Numeric(change.repeats),
        "Verdict": verdict,
        "Note": note_of(notes),
    }


def _accuracy_record(change: AccuracyChange, standard: Standard, names: Names) -> Record:
    def score(side: Sequence[EvalRow]) -> Numeric | None:
        return Numeric(f"{side[0]['score']:.3f}") if side and side[0]["score"] is not None else None

    counts = {"Questions": change.questions, "Lost": change.lost, "Gained": change.gained}
    evidence = counts | {"McNemar p": f"{mcnemar(change.lost, change.gained):.3g}"}
    return {
        "Server": names.server(change.match.rows),
        "Eval": eval_name(change.match.rows[0]),
        "Baseline": score(change.match.baseline),
        "Candidate": score(change.match.candidate),
        **{title: Numeric(cell) if change.questions else None for title, cell in evidence.items()},
        "Newly cut off": Numeric(change.cut_off) if change.cut_off else None,
        "No longer cut off": Numeric(change.recovered) if change.recovered else None,
        "Verdict": change.verdict(standard),
    }


def differences_section(points: Sequence[Match[PointRow]], titles: dict[str, str]) -> ReportSection:
    tables = []
    for arm, title in titles.items():
        differing = [
            (difference, match)
            for match in points
            if match.arm == arm and match.two_sided and not match.same_server
            for difference in differences(match.baseline, match.candidate)
        ]
        found = grouped(differing, lambda item: item[0])
        records = [
            {"Setting": Code(name), "Baseline": before, "Candidate": after, "Points": Numeric(len(where))}
            for (name, before, after), where in found.items()
        ]
        about = [[row for _, match in where for row in match.rows] for where in found.values()]
        tables.append(Table.of(title, records, about=about))
    return ReportSection("What differed", tables=tables)


def differences(
    baseline: Sequence[PointRow], candidate: Sequence[PointRow], also: Sequence[str] = ()
) -> list[tuple[str, str, str]]:
    """Each setting that differed, with its two values. `also` names further columns to look at."""
    # A server that never came up reported no versions.
    found = settings.differences(succeeded(baseline) or baseline, succeeded(candidate) or candidate, also)
    return [(one.name, _shown(one.before), _shown(one.after)) for one in found]


def _shown(values: Sequence[str]) -> str:
    """There can be several, as a resumed run may have repeats from two versions."""
    return Code(", ".join(value or "set" for value in values)) if values else "not set"


def subject_of(finding: Finding, names: Names) -> str:
    if not finding.match:
        return finding.frontier or "the whole run"
    rows = finding.match.candidate or finding.match.baseline
    return names.series(rows) if finding.whole_curve else names.point_or_eval(rows[0])


def findings_section(title: str, findings: Sequence[Finding], names: Names, with_arm: bool) -> ReportSection:
    records = [
        {
            "Where": subject_of(one, names),
            "Arm": one.match.arm if one.match and with_arm else None,
            "Reason": one.reason,
        }
        for one in findings
    ]
    about = [one.match.rows if one.match else [] for one in findings]
    return ReportSection(title, tables=[Table.of("", records, about=about)])


def verdicts_json(verdicts: Verdicts, names: Names) -> dict[str, Any]:
    standard = verdicts.standard

    def subject(change: SpeedChange | AccuracyChange | DriftChange) -> dict[str, Any]:
        row = change.match.rows[0]
        return {"point": names.point_or_eval(row), "cell_id": row["cell_id"], "arm": change.match.arm}

    return {
        "speed": [
            {
                **subject(change),
                "metric": change.metric,
                "baseline": change.baseline,
                "candidate": change.candidate,
                "change": change.relative,
                "interval": standard.interval(change.estimate) if change.estimate else None,
                "repeats": change.repeats,
                "verdict": change.verdict(standard),
            }
            for change in verdicts.speed
        ],
        "accuracy": [
            {
                **subject(change),
                "questions": change.questions,
                "lost": change.lost,
                "gained": change.gained,
                "cut_off": change.cut_off,
                "recovered": change.recovered,
                "verdict": change.verdict(standard),
            }
            for change in verdicts.accuracy
        ],
        "drift": [
            {**subject(change), **drift_json(change), "verdict": change.verdict(standard)}
            for change in verdicts.drift
        ],
        "margin": standard.margin,
        "threshold": standard.threshold,
        "comparisons": standard.comparisons,
        "looks": standard.looks,
    }


def finding_json(finding: Finding, names: Names) -> dict[str, Any]:
    match = finding.match
    return {
        "kind": finding.kind,
        "regression": finding.is_regression,
        "point": subject_of(finding, names),
        "cell_id": match.rows[0]["cell_id"] if match and not finding.whole_curve else None,
        "arm": match.arm if match else None,
        "metric": finding.metric,
        "change": finding.change,
        "reason": finding.reason,
    }
