"""Plays `repeats=auto` against made-up rows, with no servers."""

import math
import random
from dataclasses import dataclass
from functools import cache

from sweep.analysis.gate import findings_of
from sweep.analysis.statistics import Verdict
from sweep.analysis.verdicts import compare_arms
from sweep.cluster.placement import take_turns
from sweep.columns.schema import POINTS
from sweep.plan.plan import make_plan
from sweep.report.write import judge_arms
from sweep.store.results import Results, RunInfo
from sweep.store.runs import criteria_of, side_of
from sweep.strategy import strategy_for

AB = ("+exp=quickstart", "hardware=cpu", "+arms.pr.args.x-change=1", "repeats=auto")
_SUCCESS = dict.fromkeys(POINTS.names) | {"status": "ok", "valid": True}


@cache
def auto_plan(*overrides):
    return make_plan([*AB, "concurrency=1", *overrides])


def play(plan, measure, rows=None):
    """Returns the rows, and the servers of each job. `measure` gives the columns of a point's result."""
    strategy, rows, jobs = strategy_for(plan), dict(rows or {}), []

    def left(work):
        return [point for point in strategy.points(work, rows) if point.id not in rows]

    while job := next(
        (job for job in take_turns(strategy.works(rows), plan.arms) if any(map(left, job))), None
    ):
        jobs.append([])
        for work in filter(left, job):
            jobs[-1].append(work)
            for point in left(work):
                rows[point.id] = _SUCCESS | point.columns() | {"row_id": point.id} | measure(point)
    return rows, jobs


@dataclass(frozen=True)
class Outcome:
    boots: int
    found: bool  # the point that changed got the right verdict
    is_false: bool  # any other verdict is "better" or "worse"
    passes: bool  # the gate


def simulate(runs, change=0.0, points=1, noise=0.01, seed=0):
    """Each point of each boot has noise of its own. The candidate's first point is changed by `change`."""
    plan, rng = auto_plan(f"concurrency=range(1,{points + 1})"), random.Random(seed)
    info = RunInfo("ab", [], plan.arms, max_repeats=plan.config.verdict.max_repeats)
    truth = Verdict.BETTER if change > 0 else Verdict.WORSE

    def measure(point):
        factor = 1 + change if point.arms == ("pr",) and point.load.concurrency == 1 else 1
        return {"output_throughput": 100 * factor * math.exp(rng.gauss(0, noise))}

    for _ in range(runs):
        rows, jobs = play(plan, measure)
        results = Results(None, info, list(rows.values()), [], [])
        verdicts = judge_arms(results).all()
        found = bool(change) and verdicts[0] == truth
        is_false = not {Verdict.BETTER, Verdict.WORSE}.isdisjoint(verdicts[1:] if found else verdicts)
        findings = findings_of(compare_arms(side_of(results, "ab"), criteria_of(info)))
        yield Outcome(sum(map(len, jobs)), found, is_false, passes=not findings)
