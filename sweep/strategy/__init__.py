"""Strategies decide what to measure next. They see only the plan and the rows so far."""

from sweep.plan.plan import Plan
from sweep.strategy.grid import GridStrategy
from sweep.strategy.repeats import AutoRepeats
from sweep.strategy.search import LatencySearch


def strategy_for(plan: Plan) -> GridStrategy:
    if plan.history:
        from sweep.strategy.bisection.bisector import Bisector, Servers  # SciPy is slow to import

        return Bisector(plan, servers=Servers(plan.history))
    if plan.config.stopping_rule:
        return AutoRepeats(plan)
    loads = LatencySearch(plan) if plan.config.search else GridStrategy(plan)
    if not plan.config.tune.boots:
        return loads
    from sweep.strategy.tuning.tuner import Candidates, Tuner  # SciPy is slow to import

    return Tuner(plan, candidates=Candidates(plan), loads=loads)
