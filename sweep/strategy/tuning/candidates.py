"""The servers among which a tuning run chooses, and the settings that tell them apart."""

from collections.abc import Sequence
from dataclasses import replace

from sweep.analysis.names import own_axes
from sweep.model import Work
from sweep.plan.plan import Plan
from sweep.strategy.grid import ServerKey
from sweep.strategy.tuning.optimiser import Optimiser


class Candidates:
    """A candidate is known by its `recipe_id`. The first is the starting recipe."""

    def __init__(self, plan: Plan) -> None:
        self._works = {ServerKey(work.server.recipe_id, 0): work for work in plan.works}
        self.places = {work.server.recipe_id: place for place, work in enumerate(plan.works)}
        self.start = plan.works[0].server.recipe_id
        # A starting recipe that the axes miss has no values on them, so it teaches the optimiser nothing.
        self.settings = _settings([work for work in plan.works if _is_on_the_axes(work, plan)])
        self.optimiser = Optimiser.over(self.settings, plan.config.tune.seed)

    def work(self, key: ServerKey) -> Work:
        """Repeat 0 is a trial. A later repeat measures the recipe again, and needs no evals."""
        if key not in self._works:
            trial = self._works[ServerKey(key.recipe_id, 0)]
            server = replace(trial.server, repeat=key.repeat)
            self._works[key] = Work(server, tuple(replace(p, server=server, evals=()) for p in trial.points))
        return self._works[key]


def _is_on_the_axes(work: Work, plan: Plan) -> bool:
    is_split = work.server.role != "aggregated"
    return bool(work.server.axes) or not own_axes(plan.config.axes.choices, is_split=is_split)


def _settings(works: Sequence[Work]) -> dict[str, dict[str, str]]:
    """For each candidate, its values of the settings in which candidates differ. Empty if it has none."""
    by_concurrency = len({work.points[0].recipe_family_id for work in works}) < len(works)
    found = {work.server.recipe_id: _settings_of(work, by_concurrency) for work in works}
    names = dict.fromkeys(name for own in found.values() for name in own)
    varying = [name for name in names if len({own.get(name) for own in found.values()}) > 1]
    return {recipe_id: {name: own.get(name, "") for name in varying} for recipe_id, own in found.items()}


def _settings_of(work: Work, by_concurrency: bool) -> dict[str, str]:
    """A layout is just a row of the grid with a number of GPUs. Nothing here looks inside it."""
    server, heaviest = work.server, max(point.load.concurrency or 0 for point in work.points)
    return {
        "model": server.model,
        "engine": str(server.engine),
        "gpus": str(server.gpus),
        "row": work.points[0].grid_row,
        "concurrency": str(heaviest) if by_concurrency else "",  # if a flag is computed from it
        **dict(server.axes),
    }
