"""Compares one run's arms, or two runs: last night's and tonight's, or one GPU type's and another's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sweep.analysis.best import dots_of, frontier, frontier_axes, height_at
from sweep.analysis.gate import Finding, findings_of
from sweep.analysis.limits import cost_per_million_tokens
from sweep.analysis.names import Names, joined, layout_name, load_name, workload_name
from sweep.analysis.rows import distinct, grouped, load_level, method_of
from sweep.analysis.verdicts import (
    Compared,
    FrontierChange,
    Match,
    Verdicts,
    compare_arms,
    compare_sides,
    matching_arms,
    of_arm,
)
from sweep.columns import EvalRow, PointRow
from sweep.columns.meaning import title_of
from sweep.core.errors import UsageError
from sweep.core.words import counted
from sweep.report.document import Alert, Document, Numeric, Record, ReportSection, Table, note_of
from sweep.report.formatting import exclusion, percent, rounded, tally_of, troubles
from sweep.report.markdown import render_markdown
from sweep.report.sections.changes import (
    arm_titles,
    changes_section,
    differences_section,
    finding_json,
    findings_section,
    tally,
    verdicts_json,
)
from sweep.report.sections.measured import accuracy_section, speed_section
from sweep.report.sections.problems import problems_section, progress_lines
from sweep.report.write import describe_run
from sweep.store.results import Results
from sweep.store.runs import criteria_of, require_comparable, side_of

ACROSS = ("hardware", "engine", "model")
_METHOD = (
    "Each side is its best over all layouts and loads. A value between two measured points is read from the "
    "straight line that joins them. Nothing is given outside the range that both sides measured."
)


@dataclass(frozen=True)
class ComparisonReport:
    answer: str  # the gate's, in a sentence
    summary: list[str]  # the count of each verdict
    document: Document
    findings: list[Finding]
    verdicts: Verdicts
    names: Names

    @property
    def markdown(self) -> str:
        return render_markdown(self.document)

    @property
    def regressed(self) -> bool:
        """Whether B is worse than A, or does not show that it is no worse."""
        return bool(self.findings)

    def as_json(self) -> dict[str, Any]:
        return {
            "answer": self.answer,
            "summary": self.summary,
            "regressed": self.regressed,
            "simulated": any(run.simulated for run in self.document.runs),
            "findings": [finding_json(finding, self.names) for finding in self.findings],
            **verdicts_json(self.verdicts, self.names),
        }


def gate_arms(results: Results, metrics: Sequence[str] = (), margin: float | None = None) -> ComparisonReport:
    """Puts each later arm of one run through the gate. The document is the run's report, with the answer."""
    if results.run.bisection:
        raise UsageError(f"{results.directory} holds a bisection, whose verdicts are in its report.md.")
    arms, names = results.run.arms, Names(results.points, results.evals, results.run.arms)
    comparison = compare_arms(side_of(results, "The run"), criteria_of(results.run, metrics, margin))
    verdicts, findings = comparison.verdicts, findings_of(comparison)
    blamed = [one for one in findings if one.is_regression] or findings
    candidates = distinct(one.match.arm for one in blamed if one.match) or arms[1:]
    answer = _headline(findings, arms[0], " and ".join(candidates))
    report = describe_run(results, verdicts, names)
    reasons = findings_section("Why it does not pass", findings, names, with_arm=len(arms) > 2)
    document = replace(report, summary=[answer, *report.summary], opening=[reasons, *report.opening])
    return ComparisonReport(answer, tally(verdicts, arm_titles(arms)), document, findings, verdicts, names)


def has_rival_arms(results: Results) -> bool:
    """Whether the run has a later arm that does not share all its servers with the first."""
    rows: list[PointRow | EvalRow] = [*results.points, *results.evals]
    arms = results.run.arms
    return len(arms) > 1 and (not rows or any(set(row["arms"]) != set(arms) for row in rows))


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
        a, b = _aligned(a, b, across)
    arms = matching_arms(a.run.arms, b.run.arms)
    frontiers = _frontiers_of(a, b, arms, across) if across else []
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
    sides = [_value_of([*run.points, *run.evals][0], across) for run in (a, b)]
    unrun = sum(not one.candidate for one in all_evals)
    differences = differences_section(points, titles)
    runs = {"A": a, "B": b}
    answer, counts = _headline(findings, "A", "B"), tally(verdicts, titles)
    summary = [
        *(_frontier_line(pair, *sides) for pair in frontiers),
        answer,
        *(note_of([f"{side} is {run.directory}:", *progress_lines(run)], " ") for side, run in runs.items()),
        names.in_common,
        *counts,
        *([Alert(f"B did not run {counted(unrun, 'eval')} that A ran.")] if unrun else []),
        *([] if differences or across else ["Their commands and versions are the same."]),
    ]
    sections = [
        _frontiers_section(frontiers, a, b),
        findings_section("Why B does not pass", findings, names, with_arm=len(arms) > 1),
        changes_section(verdicts, names, titles, paired=False),
        differences,
        accuracy_section(_sides(evals), names),
        speed_section(_sides(points), names),
        _unmatched_section([*all_points, *all_evals], names, with_arm=len(arms) > 1),
        *(problems_section(run, names, f"Failures and warnings in {side}") for side, run in runs.items()),
    ]
    document = Document(
        title=f"Comparison: {' and '.join(distinct([a.run.experiment, b.run.experiment]))}",
        runs=[a, b],
        summary=summary,
        sections=sections,
        reruns={f"To repeat {side}:": one.run.command for side, one in runs.items() if one.run.command},
    )
    return ComparisonReport(answer, counts, document, findings, verdicts, names)


def _headline(findings: Sequence[Finding], baseline: str, candidate: str) -> str:
    if any(finding.is_regression for finding in findings):
        return Alert(f"{candidate} regressed.")
    if findings:
        return Alert(f"{candidate} does not show that it is as good as {baseline}.")
    return "No regression was shown."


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


def _aligned(a: Results, b: Results, across: Sequence[str]) -> tuple[Results, Results]:
    """The runs with new series and cell ids, which do not depend on the columns in `across`.

    A run that holds two values can be given as both A and B. The first value is then A.
    """
    in_a, in_b = (distinct(_value_of(row, across) for row in (*run.points, *run.evals)) for run in (a, b))
    if a.directory.resolve() == b.directory.resolve() and len(in_a) == 2:
        in_a, in_b = in_a[:1], in_a[1:]
    what = " and ".join(across)
    for run, values in ((a, in_a), (b, in_b)):
        if len(values) != 1:
            raise UsageError(
                f"--across needs one {what} in each run, and {run.directory} has "
                f"{', '.join(values) or 'none'}. `report` draws any number of them together."
            )
    if in_a == in_b:
        raise UsageError(f"Both runs have the {what} {in_a[0]}, so leave out --across.")
    return _relabelled(a, in_a[0], across), _relabelled(b, in_b[0], across)


def _value_of(row: Any, columns: Sequence[str]) -> str:
    return " ".join(row[column] for column in columns if row[column])


def _relabelled(run: Results, value: str, across: Sequence[str]) -> Results:
    def server(row: Any) -> list[object]:
        kept = [row[column] for column in ACROSS if column not in across]
        return [*kept, layout_name(row), sorted((row["axes"] or {}).items())]

    points: list[Any] = []
    own = [row for row in run.points if _value_of(row, across) == value]
    curves = grouped(own, lambda row: repr([*server(row), row["workload"], row["isl"], row["osl"]]))
    for series, rows in curves.items():
        # Two rows of a grid may differ only in their flags. Their names then tell them apart.
        variants = len({(row["series_id"], method_of(row)) for row in rows}) > len(set(map(method_of, rows)))
        for row in rows:
            name = f"{series} {row['grid_row'] or row['series_id']}" if variants else series
            points.append({**row, "series_id": name, "cell_id": f"{name} {load_level(row)}"})
    evals: list[Any] = [
        {**row, "cell_id": repr([*server(row), row["concurrency"]])}
        for row in run.evals
        if _value_of(row, across) == value
    ]
    return replace(run, points=points, evals=evals)


def _frontiers_of(
    a: Results, b: Results, arms: Mapping[str, str], across: Sequence[str]
) -> list[FrontierChange]:
    """`arms` gives, for each arm in B, the arm in A that it is compared with."""
    kept = [column for column in ACROSS if column not in across]
    several = len({_value_of(row, kept) for row in a.points + b.points}) > 1

    def title(row: PointRow) -> str:
        return joined(workload_name(row), _value_of(row, kept) if several else None)

    found = []
    for arm, old in arms.items():
        before, after = (grouped(of_arm(r.points, name), title) for r, name in ((a, old), (b, arm)))
        for name in filter(after.__contains__, before):
            sides = before[name], after[name]
            axes = min(map(frontier_axes, sides))
            lines = [frontier([dot for dot in dots_of(s, *axes) if dot.y > 0]) for s in sides]
            if all(lines):
                found.append(FrontierChange(joined(name, arm if len(arms) > 1 else None), *axes, *lines))
    return found


def _frontier_line(pair: FrontierChange, a: str, b: str) -> str:
    """`a` and `b` name the sides, such as h100 and h200."""
    if pair.other_work:
        return Alert(
            f"{pair.title}: {a} and {b} are not comparable, as {', '.join(pair.other_work)} differed."
        )
    if not (changes := pair.changes):
        spans = [_span(side[-1].x, side[0].x) for side in (pair.a, pair.b)]
        return f"{pair.title}: {a} ({spans[0]} tok/s/user) and {b} ({spans[1]}) do not overlap."
    low, high = (f"{1 + change:.2f}x" for change in (min(changes.values()), max(changes.values())))
    return (
        f"{pair.title}: {b} gives {low if low == high else f'{low} to {high}'} the "
        f"{title_of(pair.metric)} of {a} at equal interactivity "
        f"({_span(min(changes), max(changes))} tok/s/user)."
    )


def _frontiers_section(pairs: Sequence[FrontierChange], a: Results, b: Results) -> ReportSection:
    prices = b.run.gpu_hour_price | a.run.gpu_hour_price, a.run.gpu_hour_price | b.run.gpu_hour_price
    names = [Names(side.points, side.evals) for side in (a, b)]
    tables = [
        Table.of(pair.title, [_frontier_record(pair, x, prices, names) for x in pair.changes])
        for pair in pairs
        if not pair.other_work
    ]
    left_out = {side: tally_of(map(exclusion, run.points)) for side, run in (("A", a), ("B", b))}
    notes = [f"Points of {side} left out: {reasons}." for side, reasons in left_out.items() if reasons]
    return ReportSection("At equal interactivity", [_METHOD, *notes], tables)


def _frontier_record(
    pair: FrontierChange, level: float, prices: Sequence[Mapping[str, float]], names: Sequence[Names]
) -> Record:
    sides = dict(zip("AB", (height_at(pair.a, level), height_at(pair.b, level)), strict=True))
    costs = {
        side: cost_per_million_tokens(price.get(dots[0].rows[0]["hardware"] or ""), height)
        for (side, (height, dots)), price in zip(sides.items(), prices, strict=True)
        if pair.metric == "output_throughput_per_gpu"
    }
    notes = (note for _, dots in sides.values() for dot in dots for note in troubles(dot.rows))
    return {
        title_of(pair.interactivity): Numeric(rounded(level)),
        **{f"{title_of(pair.metric)}, {side}": Numeric(rounded(y)) for side, (y, _) in sides.items()},
        "Change": Numeric(percent(sides["B"][0] / sides["A"][0] - 1)),
        **{f"Cost, 1M output tokens, {side}": Numeric(rounded(cost)) for side, cost in costs.items()},
        **{
            f"Read from, {side}": " to ".join(joined(own.server(d.rows), load_name(d.rows[0])) for d in dots)
            for (side, (_, dots)), own in zip(sides.items(), names, strict=True)
        },
        "Note": note_of(distinct(notes)),
    }


def _span(low: float, high: float) -> str:
    return rounded(low) if low == high else f"{rounded(low)} to {rounded(high)}"
