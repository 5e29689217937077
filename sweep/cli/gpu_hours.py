"""Estimates what a plan will cost from earlier runs, and says what it assumed."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median

from sweep.cli.durations import Durations, Kind
from sweep.errors import UsageError
from sweep.plan.plan import Plan
from sweep.plan.values import Work
from sweep.store.results import Results
from sweep.words import counted


def describe_cost(plan: Plan, directories: Sequence[Path]) -> Iterator[str]:
    """Nothing is said if no earlier run has measured any of the plan's models on its GPU type."""
    runs = list(_readable(directories))
    kinds = dict.fromkeys(Kind.of(work.server) for work in plan.works)
    if not (durations := {kind: found for kind in kinds if (found := Durations(runs, kind))}):
        return
    own = next((run for run in runs if run.directory == plan.results_dir), None)
    known = [work for work in plan.works if Kind.of(work.server) in durations]
    left = _unsaved(known, own) if own else known
    hours = sum(durations[Kind.of(w.server)].seconds(w) * (w.server.gpus or 1) for w in left) / 3600
    boots = _boots_left(plan, own)
    if plan.config.tune.boots:
        hours *= boots / max(len(left), 1)

    figure = f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"
    unit = "GPU-hours" if any(work.server.gpus for work in known) else "node-hours"
    sources = sorted({str(directory) for each in durations.values() for directory in each.sources})
    yield f"About {figure} {unit}{' (simulated)' * plan.config.simulated}, going by {', '.join(sources)}."
    for kind, each in durations.items():
        boot = f"A boot of {kind.model} with {kind.engine} on {kind.hardware}"
        yield f"{boot} is taken to last {median(each.boots):,.0f} s, the median of {len(each.boots):,}."
    yield "A point is timed from the most similar earlier one, scaled by its requests and their lengths."
    if plan.config.tune.boots:
        yield f"It assumes {counted(boots, 'boot')} of an average candidate, none ended early."
    elif left != known:
        yield f"It leaves out the rows that are saved in {plan.results_dir}."
    if unknown := len(plan.works) - len(known):
        yield f"It knows nothing of {counted(unknown, 'server')} of another model, engine or GPU type."
    untimed = ({e.eval.name for e in w.evals} - durations[Kind.of(w.server)].evals.keys() for w in left)
    if names := sorted(set[str]().union(*untimed)):
        yield f"It leaves out {', '.join(names)}, which no earlier run has timed."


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
