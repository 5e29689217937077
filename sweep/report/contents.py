"""The report of one run: which parts it has, and in what order."""

from collections.abc import Sequence

from sweep.analysis.failures import failures_among
from sweep.analysis.limits import overload
from sweep.analysis.matching import between_arms, of_arm
from sweep.analysis.names import Names
from sweep.analysis.rows import failed, failed_an_eval, passed_eval, succeeded
from sweep.analysis.statistics import Verdict
from sweep.analysis.validity import is_spoiled
from sweep.analysis.verdicts import Verdicts
from sweep.columns import ServerRow
from sweep.core.words import counted
from sweep.report.commands import boots_to_show
from sweep.report.document import Alert, Document
from sweep.report.marks import warned
from sweep.report.sections.accuracy import accuracy_section
from sweep.report.sections.best import best_lines
from sweep.report.sections.changes import changes_section, tally
from sweep.report.sections.differences import differences_section
from sweep.report.sections.problems import problems_section
from sweep.report.sections.ranking import ranking_section
from sweep.report.sections.sessions import sessions_section
from sweep.report.sections.speed import speed_section
from sweep.report.sections.versions import versions_section
from sweep.report.tuning import tuning_lines, winners_command
from sweep.store.results import Results

_NO_VERDICTS = {Verdict.ONE_REPEAT, Verdict.SAME_SERVER, Verdict.NOT_MEASURED}


def describe_run(results: Results, verdicts: Verdicts, names: Names) -> Document:
    run = results.run
    titles = {arm: f"{arm} against {run.arms[0]}" for arm in run.arms[1:]}
    changes, ranking = changes_section(verdicts, names, titles, paired=True), ranking_section(results, names)
    judged, best = tally(verdicts, titles), [] if run.tuning else best_lines(results, names)
    # Verdicts are the answer if there are any. Without repeats there are none, and a ranking says more.
    ranking_first = run.tuning or (run.limits and not set(verdicts.all()) - _NO_VERDICTS)
    answer, other = (ranking, changes) if ranking_first or not changes else (changes, ranking)
    sections = [
        other,
        differences_section(between_arms(results.points, run.arms), titles),
        accuracy_section({arm: of_arm(results.evals, arm) for arm in run.arms}, names),
        sessions_section(results, names),
        speed_section({arm: of_arm(results.points, arm) for arm in run.arms}, names, run.limits),
        versions_section(results),
    ]
    return Document(
        title=run.experiment,
        runs=[results],
        summary=[
            *tuning_lines(results, names),
            *(best + judged if ranking_first else judged + best),
            *progress(results),
            *_profile_lines(results),
            names.in_common,
        ],
        opening=[answer, problems_section(results, names)],
        sections=sections,
        boots=boots_to_show(results, names),
        reruns={"To repeat this run:": run.command} if run.command else {},
        winners_command=winners_command(results),
    )


def progress(results: Results) -> list[str]:
    """The sentences that say how much of a run counts, failed or is still to do."""
    run, points = results.run, results.points
    counts = [_count(points, "point", "measured"), _count(results.evals, "eval", "passed")]
    lines = [" ".join(filter(None, counts)) or "Nothing has been measured."]
    if spoiled := sum(map(is_spoiled, points)):
        lines.append(
            Alert(
                f"Not valid: {counted(spoiled, 'point')}. Such a point wins nothing, meets no limit and is "
                "on no frontier. Remove the cause, and the same command measures it again."
            )
        )
    if run.unfinished_points or run.unfinished_checks:
        left = f"{counted(run.unfinished_points, 'point')} and {counted(run.unfinished_checks, 'eval')}"
        lines.append(Alert(f"Unfinished: {left} have yet to run. Run the same command to resume."))
    if marked := sum(map(failed_an_eval, points)):
        lines.append(
            Alert(f"A server failed an eval, so the frontier leaves out {counted(marked, 'point')}.")
        )
    if overloaded := sum(overload(row) is not None for row in points):
        where = counted(overloaded, "point")
        lines.append(Alert(f"Overloaded: at {where}, the server served fewer requests than it was offered."))
    if doubtful := sum(map(warned, points)):
        lines.append(Alert(f"There are warnings on {counted(doubtful, 'point')}."))
    return lines


def _profile_lines(results: Results) -> list[str]:
    if not results.profiled:
        return []
    names = Names([*results.points, *results.profiled], results.evals)
    return [
        Alert(f"The profile of {names.point([row])} failed: {row['error']}")
        if failed([row])
        else f"The profile of {names.point([row])} is in profiles/{row['row_id']}."
        for row in results.profiled
    ]


def _count(rows: Sequence[ServerRow], noun: str, verb: str) -> str:
    spoiled = sum(is_spoiled(row) for row in rows if "point_id" in row)
    unjudged = sum(not passed_eval(row) for row in succeeded(rows) if "eval" in row)
    good, bad = len(succeeded(rows)) - spoiled - unjudged, len(failed(failures_among(rows)))
    others = {
        "not valid": spoiled,
        "scored with no floor to pass": unjudged,
        "failed": bad,
        "overloaded the server in a search": len(failed(rows)) - bad,
    }
    parts = [f"{counted(good, noun)} {verb}", *(f"{n:,} {what}" for what, n in others.items() if n)]
    return f"{', '.join(parts)}." if rows else ""
