"""The parts of a run that only tuning has: its progress, its best.yaml and its exit status."""

import shlex

from msgspec.structs import replace

from sweep.columns.tuning import TuningOutcome
from sweep.core.status import Fault, Status
from sweep.plan.best_experiment import best_experiment
from sweep.plan.plan import Plan
from sweep.store.directory import BEST_CONFIG_DIR
from sweep.store.ledger import Ledger
from sweep.store.live import RunSnapshot, Tally


def with_tuning_progress(run: RunSnapshot, ledger: Ledger) -> RunSnapshot:
    """Most of the plan's servers never run, so the totals are those of the boots that the budget allows."""
    if not (outcome := ledger.strategy.outcome(ledger.done)):
        return run
    left = list(filter(None, map(ledger.left, ledger.works())))
    over = len(ledger.works()) - len(left)
    to_come = 0 if outcome["finished"] else max(outcome["budget"] - over, len(left))
    points = sum("point_id" in row for row in ledger.done.values())
    evals = len(ledger.done) - points
    points_left = sum(len(work.points) for work in left)
    points_left += max(to_come - len(left), 0) * len(ledger.plan.works[0].points)
    return replace(
        run,
        points=Tally(points, points + points_left),
        evals=Tally(evals, evals + sum(len(work.evals) for work in left)),
        servers=Tally(over, over + to_come),
    )


def best_yaml(plan: Plan, outcome: TuningOutcome) -> str | None:
    if not outcome["winner"]:
        return None
    what = "The best recipe that tuning found" + " so far" * (not outcome["finished"])
    return f"# {what}. To run it:\n#   {best_command(plan)}\n" + best_experiment(
        plan, outcome["winner"]["recipe_id"]
    )


def best_command(plan: Plan) -> str:
    return f"python -m sweep --config-dir {shlex.quote(str(plan.results_dir / BEST_CONFIG_DIR))} +exp=best"


def tuning_failed(ledger: Ledger, outcome: TuningOutcome) -> bool:
    """That some candidates do not work is what tuning finds out. It is a failure only if none does."""
    faults = {Status(row["status"]).fault for row in ledger.failures()}  # a row that is not valid has none
    return not outcome["winner"] or bool(faults - {Fault.RECIPE})
