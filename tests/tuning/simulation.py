"""Plays a tuning run against made-up rows, with no servers."""

import random
from dataclasses import replace
from itertools import count

from sweep.analysis.validity import validity_columns
from sweep.strategy import strategy_for
from sweep.strategy.grid import Circumstances, ServerKey


class Simulation:
    """`measure` takes a point or an eval, and returns the columns of its result."""

    def __init__(self, plan, measure, gpus=1, rows=()):
        self.measure, self.rows, self._ids = measure, dict(rows), count(len(rows))
        self.strategy = replace(strategy_for(plan), circumstances=Circumstances(gpus))
        self.running, self.booted, self.in_use = [], [], []

    def run(self, boots=None):
        """Boots end in the order in which they began. With `boots`, the run is killed after so many."""
        while self._start_what_fits() and len(self.booted) != boots:
            self.booted.append(work := self.running.pop(0))
            while left := self._left(work):
                result = {"row_id": next(self._ids), "boot_id": work.server.id, "started_at": 1}
                row = left[0].columns() | result | {"status": "ok"} | self.measure(left[0])
                self.rows[left[0].id] = _completed(row) if "point_id" in row else row
        return self.strategy.outcome(self.rows)

    def _left(self, work):
        wanted = [*self.strategy.points(work, self.rows), *self.strategy.evals(work, self.rows)]
        return [each for each in wanted if each.id not in self.rows]

    def _start_what_fits(self):
        known = self.strategy.circumstances
        for work in self.strategy.works(self.rows):
            fits = sum(each.server.gpus or 1 for each in [*self.running, work]) <= known.gpus
            if fits and work not in self.running and self._left(work):
                self.running.append(work)
        self.in_use.append(sum(work.server.gpus or 1 for work in self.running))
        placed = {ServerKey(work.server.recipe_id, work.server.repeat) for work in self.running}
        self.strategy = replace(self.strategy, circumstances=replace(known, placed=known.placed | placed))
        return self.running


def _completed(row):
    per_gpu = {
        f"{name}_per_gpu": row[name] / row["gpus"]
        for name in ("output_throughput", "total_token_throughput")
        if row.get(name) and row["gpus"]
    }
    return validity_columns(row) | per_gpu | row


def with_tune(plan, **settings):
    tune = plan.config.tune.model_copy(update=settings)
    return replace(plan, config=plan.config.model_copy(update={"tune": tune}))


def tune_on(landscape, seed, at_once=1):
    """Starts from a random recipe that boots and is not good enough. Returns the winner and the outcome."""
    rng, plan = random.Random(f"{landscape.name} {seed}"), landscape.plan
    by_text = {tuple(map(str, combination)): combination for combination in landscape.truth}
    known = {work.server.recipe_id: by_text[landscape.words_of(work.server)] for work in plan.works[1:]}
    start = starting_combination(landscape, rng)
    works = sorted(plan.works[1:], key=lambda work: known[work.server.recipe_id] != start)

    def measure(point):
        return landscape.row(known[point.server.recipe_id], point, rng)

    plan = with_tune(replace(plan, works=tuple(works)), boots=landscape.boots, seed=seed, parallel=at_once)
    simulation = Simulation(plan, measure, gpus=at_once * max(work.server.gpus or 1 for work in works))
    outcome = simulation.run()
    assert len(simulation.booted) <= landscape.boots
    return known[outcome["winner"]["recipe_id"]], start, outcome


def starting_combination(landscape, rng):
    good = landscape.good
    return rng.choice([each for each, value in landscape.truth.items() if value and each not in good])
