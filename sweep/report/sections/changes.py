"""The verdicts, and the evidence for each."""

from collections import Counter

from sweep.report.document import Figure, Section, Table
from sweep.report.figures import figure, percent, title_of
from sweep.report.names import Names
from sweep.report.rows import distinct, failed_checks, grouped, succeeded
from sweep.report.sections.accuracy import check_name
from sweep.report.sections.speed import FAILED_CHECKS
from sweep.report.statistics import MOST_FURTHER_REPEATS, Standard, Verdict, mcnemar
from sweep.report.verdicts import AccuracyChange, SpeedChange, Verdicts
from sweep.store.files import Row
from sweep.words import counted

Record = dict[str, str | None]


def changes_section(
    verdicts: Verdicts, names: Names, titles: dict[str, str], notes: list[str], *, paired: bool
) -> Section:
    """`titles` says, for each candidate arm, what is compared with what."""
    standard = verdicts.standard
    speed = [change for change in verdicts.speed if not change.match.same_server]
    accuracy = [change for change in verdicts.accuracy if not change.match.same_server]
    tables = [
        Table.of(
            f"{title_of(metric)}: {titles[arm]}",
            [_speed_record(change, standard, names, paired) for change in changes],
        )
        for (arm, metric), changes in grouped(speed, lambda c: (c.match.arm, c.metric)).items()
    ]
    tables += [
        Table.of(
            f"Accuracy, question by question: {titles[arm]}",
            [_accuracy_record(change, standard, names) for change in changes],
        )
        for arm, changes in grouped(accuracy, lambda change: change.match.arm).items()
    ]
    tables.append(_shared_servers(verdicts, names))
    if any(change.estimate for change in verdicts.speed):
        notes = [
            *notes,
            "Each boot is one sample.",
            f"Intervals are 95%, corrected for {counted(standard.comparisons, 'comparison')}.",
            f"Equivalent means within ±{standard.margin * 100:g}%.",
        ]
    return Section("Verdicts", notes, tables)


def tally(verdicts: Verdicts, titles: dict[str, str]) -> list[str]:
    """The verdicts in a line for each arm and metric."""
    found = [(c.match.arm, title_of(c.metric), c.verdict(verdicts.standard)) for c in verdicts.speed]
    found += [(c.match.arm, "Accuracy", c.verdict(verdicts.standard)) for c in verdicts.accuracy]
    lines = []
    for (arm, subject), group in grouped(found, lambda item: item[:2]).items():
        counts = Counter(verdict for _, _, verdict in group)
        parts = [f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict]]
        lines.append(f"{subject} ({titles[arm]}): {', '.join(parts)}.")
    if any(verdict == Verdict.ONE_REPEAT for _, _, verdict in found):
        lines.append("One boot cannot tell a change from noise: raise repeats to 2 or more for a verdict.")
    return lines


def _shared_servers(verdicts: Verdicts, names: Names) -> Table:
    """Kept apart, or they would bury the points at which the arms differ."""
    shared = [change.match for change in verdicts.speed if change.match.same_server]
    records: list[Record] = [
        {"Server": series, "Arm": arm, "Verdict": Verdict.SAME_SERVER}
        for series, arm in distinct((names.series(match.rows), match.arm) for match in shared)
    ]
    return Table.of("Same server as the baseline, so nothing to compare", records, folded=True)


def _speed_record(change: SpeedChange, standard: Standard, names: Names, paired: bool) -> Record:
    verdict, estimate, match = change.verdict(standard), change.estimate, change.match
    interval = estimate.interval(standard.comparisons) if estimate else ()
    notes = [FAILED_CHECKS] * failed_checks(match.rows)
    notes += distinct(row["status"] for row in match.rows if row["status"] != "ok")
    if estimate and verdict == Verdict.INCONCLUSIVE:
        further = standard.further_repeats(estimate)
        amount = (
            f"about {counted(further, 'more repeat')}"
            if further
            else f"over {MOST_FURTHER_REPEATS} more repeats"
        )
        notes.append(f"{amount} to settle")
    if paired and any(len(set(map(_placement, succeeded(pair)))) > 1 for pair in match.pairs()):
        notes.append("⚠ not on the same node and GPUs")
    return {
        "Point": names.point(match.rows),
        "Baseline": Figure(figure(change.baseline)),
        "Candidate": Figure(figure(change.candidate)),
        "Change": Figure(percent(change.relative)),
        "95% interval": Figure(" to ".join(map(percent, interval))),
        "Repeats": Figure(change.repeats),
        "Verdict": verdict,
        "Note": "; ".join(notes),
    }


def _placement(row: Row) -> tuple[str, frozenset[str]]:
    return row["node"], frozenset(row["gpu_ids"] or ())


def _accuracy_record(change: AccuracyChange, standard: Standard, names: Names) -> Record:
    def score(side: list[Row]) -> Figure | None:
        return Figure(f"{side[0]['score']:.3f}") if side and side[0]["score"] is not None else None

    compared = change.questions > 0
    return {
        "Server": names.server(change.match.rows),
        "Check": check_name(change.match.rows[0]),
        "Baseline": score(change.match.baseline),
        "Candidate": score(change.match.candidate),
        "Questions": Figure(change.questions) if compared else None,
        "Lost": Figure(change.lost) if compared else None,
        "Gained": Figure(change.gained) if compared else None,
        "McNemar p": Figure(f"{mcnemar(change.lost, change.gained):.3g}") if compared else None,
        "Verdict": change.verdict(standard),
    }
