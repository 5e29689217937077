"""Estimates what a plan will cost from earlier runs, and says what it assumed."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from sweep.cluster.durations import Durations, boot_task
from sweep.core.errors import UsageError
from sweep.core.words import counted, marked
from sweep.model import Work
from sweep.plan.plan import Plan
from sweep.store.results import Results


def describe_cost(plan: Plan, directories: Sequence[Path]) -> Iterator[str]:
    """Nothing is said if no earlier run has measured any of the plan's models on its GPU type."""
    runs = [run for run in _readable(directories) if run.simulated == plan.config.simulated]
    own = next((run for run in runs if run.directory == plan.results_dir), None)
    durations = _learned_from(runs)
    if not (known := [work for work in plan.works if durations.knows_setup(work.server)]):
        return
    left, boots = _unsaved(known, own) if own else known, _boots_left(plan, own)
    if plan.config.tune.boots:
        for boot in own.boots if own and own.run.tuning else ():
            durations.learn_candidate(boot)
        hours = boots * fmean(durations.candidate_seconds(w) * (w.server.gpus or 1) for w in known) / 3600
    else:
        hours = sum(durations.work_seconds(work) * (work.server.gpus or 1) for work in left) / 3600

    figure = f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"
    unit = "GPU-hours" if any(work.server.gpus for work in known) else "node-hours"
    setups = {(work.server.model, work.server.engine, work.server.hardware): work.server for work in known}
    sources = sorted(
        str(run.directory)
        for run in runs
        if any((row["model"], row["engine"], row["hardware"]) in setups for row in run.points)
    )
    yield f"About {figure} {marked(unit, plan.config.simulated)}, going by {', '.join(sources)}."
    for (model, engine, hardware), server in setups.items():
        seconds = durations.seconds(boot_task(server))
        yield f"A boot of {model} with {engine} on {hardware} is taken to last {seconds:,.0f} s."
    yield "A point or an eval is timed from the most similar earlier ones, by its rounds and its tokens."
    if plan.config.tune.boots:
        yield f"It assumes {counted(boots, 'boot')} of an average candidate."
    elif left != known:
        yield f"It leaves out the rows that are saved in {plan.results_dir}."
    if unknown := len(plan.works) - len(known):
        yield f"It knows nothing of {counted(unknown, 'server')} of another model, engine or GPU type."


def _learned_from(runs: Sequence[Results]) -> Durations:
    durations = Durations()
    for run in runs:
        for boot in run.boots:
            durations.learn_boot(boot)
        for row in (*run.points, *run.evals):
            durations.learn_row(row)
    return durations


def _readable(directories: Sequence[Path]) -> Iterator[Results]:
    for directory in directories:
        with suppress(UsageError):  # a damaged run is no reason to refuse a plan
            yield Results.open(directory)


def _boots_left(plan: Plan, own: Results | None) -> int:
    outcome = own and own.run.tuning
    goes_on = outcome and outcome["start"]["recipe_id"] == plan.works[0].server.recipe_id
    return max((plan.config.tune.boots or 0) - (outcome["boots"] if outcome and goes_on else 0), 0)


def _unsaved(works: Sequence[Work], own: Results) -> list[Work]:
    """A search that has begun counts as saved."""
    saved = {row["point_id"] for row in own.points} | {row["check_id"] for row in own.evals}
    searched = {(row["server_id"], row["series_id"]) for row in own.points if row["search"]}
    left = []
    for work in works:
        unsearched = (p for p in work.points if not p.search or (work.server.id, p.series_id) not in searched)
        points = tuple(point for point in unsearched if point.id not in saved)
        evals = tuple(each for each in work.evals if each.id not in saved)
        left += [Work(work.server, points, evals)] if points or evals else []
    return left
