"""Several runs as one `Results`, and what the report over them says."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sweep.analysis.matching import of_arm
from sweep.analysis.names import Names
from sweep.analysis.rows import distinct, newest_of_each_curve
from sweep.report.commands import boots_to_show
from sweep.report.contents import progress
from sweep.report.document import Document
from sweep.report.history.trend import Trend
from sweep.report.history.trend_text import changes_over_time, runs_section, title_of_runs, trend_lines
from sweep.report.sections.accuracy import accuracy_section
from sweep.report.sections.best import best_lines
from sweep.report.sections.problems import problems_section
from sweep.report.sections.ranking import ranking_section
from sweep.report.sections.sessions import sessions_section
from sweep.report.sections.speed import speed_section
from sweep.store.results import Results
from sweep.store.runs import Run


def labelled(runs: Sequence[Run]) -> list[Run]:
    """Gives each row the name of its run, and the whole path of its log.

    Runs may be copies of each other, so older rows get ids of their own. The newest run keeps its ids,
    because they name its files.
    """

    def label(run: Run, rows: Sequence[Any]) -> list[Any]:
        prefix, folder = "" if run is runs[-1] else f"{run.name}/", run.results.directory.absolute()
        return [
            row
            | {
                "run": run.name,
                "row_id": prefix + row["row_id"],
                "log": row["log"] and f"{folder}/{row['log']}",
            }
            for row in rows
        ]

    def relabelled(run: Run) -> Results:
        old = run.results
        return Results(
            old.directory, old.run, *(label(run, rows) for rows in (old.points, old.evals, old.boots))
        )

    return [replace(run, results=relabelled(run)) for run in runs]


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


def describe_runs(trend: Trend, everything: Results, names: Names) -> Document:
    newest, arms = trend.runs[-1], everything.run.arms
    current = replace(everything, points=newest_of_each_curve(everything.points))
    return Document(
        title=title_of_runs(trend.runs),
        simulated=everything.simulated,
        summary=[
            *trend_lines(trend, names),
            *best_lines(current, names),
            f"The newest run is {newest.name}: {' '.join(progress(newest.results))}",
            "Rankings and the table of speed use the newest run that has each server.",
            names.in_common,
        ],
        opening=[
            changes_over_time(trend, names),
            ranking_section(current, names),
            problems_section(everything, names),
        ],
        sections=[
            runs_section(trend.runs),
            accuracy_section({arm: of_arm(newest.results.evals, arm) for arm in arms}, names),
            sessions_section(current, names),
            speed_section({arm: of_arm(current.points, arm) for arm in arms}, names, current.run.limits),
        ],
        boots=boots_to_show(newest.results, names),
        reruns={f"To repeat {newest.name}:": command} if (command := newest.results.run.command) else {},
    )
