"""The reports of one run or of several: which parts they have, in what order, and their two files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sweep.analysis.names import Names, joined
from sweep.analysis.rows import distinct, failed, newest_of_each_curve
from sweep.analysis.statistics import Verdict
from sweep.analysis.verdicts import Verdicts, between_arms, compare_arms, of_arm
from sweep.core.errors import UsageError
from sweep.core.files import write_text
from sweep.core.words import counted, some
from sweep.profiles.classes import rules_with
from sweep.report.bisection import Bisection
from sweep.report.charts.changes import history_charts, interval_charts
from sweep.report.charts.chart import Chart
from sweep.report.charts.timeline import timeline_charts
from sweep.report.commands import boots_to_show
from sweep.report.document import Alert, Document, note_of
from sweep.report.explanation import Explanation, explanations
from sweep.report.history import (
    History,
    bisect_command,
    changes_over_time,
    combined,
    gate_section,
    runs_section,
    trend_lines,
)
from sweep.report.long_context import long_context_section
from sweep.report.markdown import render_markdown
from sweep.report.overlay import Published, beside, overlay_line, overlay_section
from sweep.report.page import render_page
from sweep.report.profiled import subjects_of
from sweep.report.sections.changes import arm_titles, changes_section, differences_section, tally
from sweep.report.sections.fleet_size import fleet_lines, fleet_section
from sweep.report.sections.hardware import boots_section, hardware_section
from sweep.report.sections.kv_cache import kv_cache_section
from sweep.report.sections.measured import accuracy_section, sessions_section, speed_section, versions_section
from sweep.report.sections.problems import problems_section, progress_lines
from sweep.report.sections.ranking import best_lines, ranking_section, tuning_lines, winners_command
from sweep.store.results import Results
from sweep.store.runs import Run, criteria_of, side_of

_NO_VERDICTS = {Verdict.ONE_REPEAT, Verdict.SAME_SERVER, Verdict.NOT_MEASURED}


def write_reports(
    results: Results, out: Path | None = None, published: Sequence[Published] = ()
) -> list[Path]:
    names = Names(results.points, results.evals, results.run.arms)
    if results.run.bisection:
        bisection = Bisection(results, names)
        document, changes = describe_bisection(results, bisection, names), bisection.charts()
    else:
        verdicts = judge_arms(results)
        explained = explanations(subjects_of(results, rules_with())) if results.profiled else []
        document = describe_run(results, verdicts, names, explained)
        changes = [*interval_charts(verdicts, names), *(chart for each in explained for chart in each.charts)]
    charts = {"Changes": changes, "Timeline": timeline_charts(results, names)}
    return _write(out or results.directory, document, results, names, charts, published)


def judge_arms(results: Results) -> Verdicts:
    """A report has no threshold, so it gives no verdict on a single repeat."""
    criteria = replace(criteria_of(results.run), threshold=None)
    return compare_arms(side_of(results, results.run.experiment), criteria).verdicts


def write_history(history: History, out: Path, published: Sequence[Published] = ()) -> list[Path]:
    everything = combined(history.runs)
    names = Names(everything.points, everything.evals)
    charts = {
        "Changes": history_charts(history, names),
        "Timeline": timeline_charts(history.runs[-1].results, names),
    }
    return _write(out, describe_runs(history, everything, names), everything, names, charts, published)


def _write(
    out: Path,
    document: Document,
    results: Results,
    names: Names,
    charts: dict[str, list[Chart]],
    published: Sequence[Published],
) -> list[Path]:
    shown = beside(published, results.points) if published else []
    if published:
        summary = [*document.summary, overlay_line(published, shown)]
        document = replace(document, summary=summary, sections=[*document.sections, overlay_section(shown)])
    reports = {
        out / "report.md": render_markdown(document),
        out / "report.html": render_page(document, results, names, charts, shown),
    }
    for path, text in reports.items():
        try:
            write_text(path, text)
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror or error}.") from None
    return list(reports)


def describe_run(
    results: Results, verdicts: Verdicts, names: Names, explained: Sequence[Explanation] = ()
) -> Document:
    run = results.run
    titles = arm_titles(run.arms)
    changes, ranking = changes_section(verdicts, names, titles, paired=True), ranking_section(results, names)
    judged, best = tally(verdicts, titles), [] if run.tuning else best_lines(results, names)
    # Verdicts are the answer if there are any. Without repeats there are none, and a ranking says more.
    ranking_first = run.tuning or (run.limits and not set(verdicts.all()) - _NO_VERDICTS)
    answer, other = (ranking, changes) if ranking_first or not changes else (changes, ranking)
    sections = [
        other,
        *(each.section for each in explained),
        differences_section(between_arms(results.points, run.arms), titles),
        accuracy_section({arm: of_arm(results.evals, arm) for arm in run.arms}, names),
        long_context_section(results, names),
        sessions_section(results, names),
        speed_section({arm: of_arm(results.points, arm) for arm in run.arms}, names, run.limits),
        hardware_section(results, names),
        boots_section(results, names),
        kv_cache_section(results, names),
        versions_section(results),
    ]
    return Document(
        title=run.experiment,
        runs=[results],
        summary=[
            *fleet_lines(results, names),
            *tuning_lines(results, names),
            *(best + judged if ranking_first else judged + best),
            *(line for each in explained for line in each.summary),
            *progress_lines(results),
            *profile_lines(results),
            names.in_common,
        ],
        opening=[fleet_section(results, names), answer, problems_section(results, names)],
        sections=sections,
        boots=boots_to_show(results, names),
        reruns={"To repeat this run:": run.command} if run.command else {},
        winners_command=winners_command(results),
    )


def describe_bisection(results: Results, bisection: Bisection, names: Names) -> Document:
    return Document(
        title=f"Bisection: {results.run.experiment}",
        runs=[results],
        summary=[*bisection.lines(), names.in_common],
        opening=bisection.evidence(),
        sections=[bisection.history(), problems_section(results, names), versions_section(results)],
        boots=boots_to_show(results, names),
        reruns=bisection.explaining() | {"To repeat this bisection:": results.run.command},
    )


def profile_lines(results: Results) -> list[str]:
    if not results.profiled:
        return []
    names = Names(results.all_points, results.evals)
    lines: list[str] = []
    for row in results.profiled:
        subject = f"The profile of {joined(names.point([row]), names.arm(row))}"
        if failed([row]):
            lines.append(Alert(f"{subject} failed: {row['error']}"))
        else:
            lines.append(f"{subject} is in profiles/{row['row_id']}.")
    return lines


def describe_runs(history: History, everything: Results, names: Names) -> Document:
    if not (history.trend.has_baseline or history.trend.followed):  # these are runs of different things
        history = replace(history, trend=replace(history.trend, findings=[]))
    newest, arms = history.runs[-1], everything.run.arms
    command = newest.results.run.command
    current = replace(everything, points=newest_of_each_curve(everything.points))
    return Document(
        title=_title_of(history.runs),
        runs=[everything],
        summary=[
            *trend_lines(history, names),
            *fleet_lines(current, names),
            *best_lines(current, names),
            note_of([f"The newest run is {newest.name}:", *progress_lines(newest.results)], " "),
            "Rankings and the table of speed use the newest run that has each server.",
            names.in_common,
        ],
        opening=[
            changes_over_time(history.trend, names),
            fleet_section(current, names),
            ranking_section(current, names),
            problems_section(everything, names),
        ],
        sections=[
            gate_section(history, names),
            runs_section(history.runs),
            accuracy_section({arm: of_arm(newest.results.evals, arm) for arm in arms}, names),
            long_context_section(newest.results, names),
            sessions_section(current, names),
            speed_section({arm: of_arm(current.points, arm) for arm in arms}, names, current.run.limits),
            hardware_section(current, names),
            kv_cache_section(current, names),
        ],
        boots=boots_to_show(newest.results, names),
        reruns=_bisecting(history) | ({f"To repeat {newest.name}:": command} if command else {}),
    )


def describe_trend(history: History, names: Names) -> Document:
    runs = history.runs
    return Document(
        title=f"Trend: {_title_of(runs)}",
        runs=[run.results for run in runs],
        summary=[*trend_lines(history, names), names.in_common],
        sections=[gate_section(history, names), changes_over_time(history.trend, names), runs_section(runs)],
        reruns=_bisecting(history),
    )


def _bisecting(history: History) -> dict[str, list[str]]:
    if not (command := bisect_command(history)):
        return {}
    if "--images" in command:
        return {"To find the first bad image, put any that came between these into the list:": command}
    return {"To find the first bad commit:": command}


def _title_of(runs: Sequence[Run]) -> str:
    return f"{some(distinct(run.results.run.experiment for run in runs))}, {counted(len(runs), 'run')}"
