"""Compares two finished runs, such as last night's and tonight's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sweep.analysis.gate import Finding, findings_of
from sweep.analysis.matching import Compared, Match
from sweep.analysis.names import Names
from sweep.analysis.rows import distinct
from sweep.analysis.verdicts import compare_sides, matching_arms
from sweep.columns import EvalRow, PointRow
from sweep.core.errors import UsageError
from sweep.core.words import counted
from sweep.report.across import ACROSS, aligned, frontier_line, frontiers_of, frontiers_section, value_of
from sweep.report.document import Alert, Document, ReportSection, Table, note_of
from sweep.report.markdown import render_markdown
from sweep.report.sections.changes import changes_section, differences_section, findings_section, tally
from sweep.report.sections.measured import accuracy_section, speed_section
from sweep.report.sections.problems import problems_section, progress
from sweep.store.results import Results
from sweep.store.runs import criteria_of, require_comparable, side_of


@dataclass(frozen=True)
class ComparisonReport:
    markdown: str
    findings: list[Finding]

    @property
    def regressed(self) -> bool:
        """Whether B is worse than A, or does not show that it is no worse."""
        return bool(self.findings)


def compare(
    a: Results,
    b: Results,
    metrics: Sequence[str] = (),
    margin: float | None = None,
    across: Sequence[str] = (),
) -> ComparisonReport:
    """`metrics` and `margin` replace run B's own. A margin that is given is also the threshold.

    `across` names the columns in which the runs are meant to differ. Their frontiers are then compared too.
    """
    require_comparable([a, b])
    if across:
        a, b = aligned(a, b, across)
    arms = matching_arms(a.run.arms, b.run.arms)
    frontiers = frontiers_of(a, b, arms, across) if across else []
    comparison = compare_sides(side_of(a, "A"), side_of(b, "B"), criteria_of(b.run, metrics, margin))
    all_points, all_evals, verdicts = comparison.points, comparison.evals, comparison.verdicts
    points = [one for one in all_points if one.two_sided]
    evals = [one for one in all_evals if one.two_sided]
    if not points and not evals and not frontiers:
        raise UsageError(
            f"{a.directory} and {b.directory} have no point in common. {_why_none_match(a, b, across)}"
        )

    names = Names([*a.points, *b.points], [*a.evals, *b.evals])
    titles = {arm: "B against A" if len(arms) == 1 else f"B against A, arm {arm}" for arm in arms}
    findings = findings_of(replace(comparison, frontiers=frontiers) if across else comparison)
    sides = [value_of([*run.points, *run.evals][0], across) for run in (a, b)]
    unrun = sum(not one.candidate for one in all_evals)
    differences = differences_section(points, titles)
    summary = [
        *(frontier_line(pair, *sides) for pair in frontiers),
        _headline(findings),
        *(
            note_of([f"{side} is {run.directory}:", *progress(run)], " ")
            for side, run in (("A", a), ("B", b))
        ),
        names.in_common,
        *tally(verdicts, titles),
        *([Alert(f"B did not run {counted(unrun, 'eval')} that A ran.")] if unrun else []),
        *([] if differences or across else ["Their commands and versions are the same."]),
    ]
    sections = [
        frontiers_section(frontiers, a, b),
        findings_section("Why B does not pass", findings, names, with_arm=len(arms) > 1),
        changes_section(verdicts, names, titles, paired=False),
        differences,
        accuracy_section(_sides(evals), names),
        speed_section(_sides(points), names),
        _unmatched_section([*all_points, *all_evals], names, with_arm=len(arms) > 1),
        problems_section(a, names, "Failures and warnings in A"),
        problems_section(b, names, "Failures and warnings in B"),
    ]
    document = Document(
        title=f"Comparison: {' and '.join(distinct([a.run.experiment, b.run.experiment]))}",
        runs=[a, b],
        summary=summary,
        sections=sections,
        reruns={
            f"To repeat {side}:": one.run.command for side, one in (("A", a), ("B", b)) if one.run.command
        },
    )
    return ComparisonReport(render_markdown(document), findings)


def _headline(findings: Sequence[Finding]) -> str:
    if any(finding.is_regression for finding in findings):
        return Alert("B regressed.")
    return Alert("B does not show that it is as good as A.") if findings else "No regression was shown."


def _why_none_match(a: Results, b: Results, across: Sequence[str]) -> str:
    before, after = ({row["measure"] for row in run.points} for run in (a, b))
    if before and after and before.isdisjoint(after):
        return "One measured the steady state and the other a fixed count, and those are never compared."
    for column in ("engine", "model", "hardware", "workload", "tp", "isl", "osl", "concurrency"):
        in_a, in_b = (distinct(str(row.get(column)) for row in run.points) for run in (a, b))
        if column not in across and in_a and in_b and set(in_a).isdisjoint(in_b):
            hint = f" To compare those, add --across {column}." if column in ACROSS else ""
            return f"They differ in {column}: {', '.join(in_a)} against {', '.join(in_b)}.{hint}"
    return "Points are matched by their place in the grid, and by arm where a run has several."


def _sides(matches: Sequence[Match[Compared]]) -> dict[str, list[Compared]]:
    several = len({one.arm for one in matches}) > 1
    sides: dict[str, list[Compared]] = {}
    for one in matches:
        for run, rows in (("A", one.baseline), ("B", one.candidate)):
            sides.setdefault(f"{run} {one.arm}" if several else run, []).extend(rows)
    return sides


def _unmatched_section(
    matches: Sequence[Match[PointRow | EvalRow]], names: Names, with_arm: bool
) -> ReportSection:
    records = [
        {
            "Point or eval": names.point_or_eval(one.rows[0]),
            "Arm": one.arm if with_arm else None,
            "Only in": "A" if one.baseline else "B",
        }
        for one in matches
        if not one.two_sided
    ]
    return ReportSection("In only one of the runs", tables=[Table.of("", records)])
