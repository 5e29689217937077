"""Several runs as one `Results`, and what the report over them says."""

from collections.abc import Sequence
from dataclasses import replace

from sweep.analysis.matching import of_arm
from sweep.analysis.names import Names
from sweep.analysis.rows import distinct, newest_of_each_curve
from sweep.report.commands import boots_to_show
from sweep.report.contents import progress
from sweep.report.document import Document, note_of
from sweep.report.history.history import History
from sweep.report.history.trend_text import (
    changes_over_time,
    gate_section,
    runs_section,
    title_of_runs,
    trend_lines,
)
from sweep.report.sections.accuracy import accuracy_section
from sweep.report.sections.best import best_lines
from sweep.report.sections.problems import problems_section
from sweep.report.sections.ranking import ranking_section
from sweep.report.sections.sessions import sessions_section
from sweep.report.sections.speed import speed_section
from sweep.store.results import Results
from sweep.store.runs import Run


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


def describe_runs(history: History, everything: Results, names: Names) -> Document:
    if not (history.trend.has_baseline or history.trend.followed):  # these are runs of different things
        history = replace(history, trend=replace(history.trend, findings=[]))
    newest, arms = history.runs[-1], everything.run.arms
    current = replace(everything, points=newest_of_each_curve(everything.points))
    return Document(
        title=title_of_runs(history.runs),
        runs=[everything],
        summary=[
            *trend_lines(history, names),
            *best_lines(current, names),
            note_of([f"The newest run is {newest.name}:", *progress(newest.results)], " "),
            "Rankings and the table of speed use the newest run that has each server.",
            names.in_common,
        ],
        opening=[
            changes_over_time(history.trend, names),
            ranking_section(current, names),
            problems_section(everything, names),
        ],
        sections=[
            gate_section(history, names),
            runs_section(history.runs),
            accuracy_section({arm: of_arm(newest.results.evals, arm) for arm in arms}, names),
            sessions_section(current, names),
            speed_section({arm: of_arm(current.points, arm) for arm in arms}, names, current.run.limits),
        ],
        boots=boots_to_show(newest.results, names),
        reruns={f"To repeat {newest.name}:": command} if (command := newest.results.run.command) else {},
    )
