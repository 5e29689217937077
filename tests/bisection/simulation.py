"""Plays a bisection against made-up rows, with no servers."""

import math
import random
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count

from sweep.analysis.validity import validity_columns
from sweep.plan.bisection import bisect_images
from sweep.strategy import strategy_for
from sweep.strategy.grid import Circumstances, ServerKey

NO_BOOT = {"status": "boot_failed", "started_at": None}


@cache
def plan_over(commits, *overrides):
    """The good end, and so many after it. Each is named by its position."""
    images = [f"engine:{position}" for position in range(commits + 1)]
    return bisect_images(images, ["+exp=quickstart", "hardware=cpu", "runtime=podman", *overrides])


@dataclass
class World:
    """`losses` says how much throughput is lost from each position on. `nodes` has each node's speed."""

    seed: int = 0
    losses: dict = field(default_factory=dict)
    noise: float = 0.01
    broken: frozenset = frozenset()
    nodes: tuple = (1,)
    wild: float = 0  # the share of boots that are 3 to 20% slower for no reason

    def __post_init__(self):
        self.rng = random.Random(f"boots {self.seed}")

    def measure(self, item, position, node):
        if position in self.broken:
            return NO_BOOT
        speed = math.prod(1 - loss for start, loss in self.losses.items() if position >= start)
        if self.rng.random() < self.wild:
            speed *= 1 - self.rng.uniform(0.03, 0.2)
        return {"output_throughput": 1000 * speed * self.nodes[node] * self.rng.lognormvariate(0, self.noise)}


def random_world(seed, commits=256, steps=(0.05,), broken=0.1, nodes=1, node_spread=0, **others):
    rng = random.Random(f"world {seed}")
    return World(
        seed,
        dict(zip(rng.sample(range(1, commits + 1), len(steps)), steps, strict=True)),
        broken=frozenset(rng.sample(range(1, commits), round(broken * commits))),
        nodes=tuple(rng.lognormvariate(0, node_spread) for _ in range(nodes)),
        **others,
    )


class Simulation:
    """Each node runs one job at a time, and a job goes to any that is free."""

    def __init__(self, plan, measure, nodes=1, rows=(), answers=lambda row: ()):
        self.measure, self.rows, self._ids = measure, dict(rows), count(len(rows))
        self.strategy = replace(strategy_for(plan), circumstances=Circumstances(nodes, answers=answers))
        self._free, self._running, self._rng = list(range(nodes)), [], random.Random(0)
        self.booted, self.named, self.most_at_once, self.turns = [], set(), 0, 0

    def run(self, boots=None):
        """With `boots`, the run is killed after so many."""
        while self._start_what_fits():
            self.turns += 1
            for node, job in list(self._running):
                if len(self.booted) == boots:
                    return self.strategy.bisection(self.rows)
                self._boot(job.pop(0), node)
                if not job:
                    self._running.remove((node, job))
                    self._free.append(node)
        return self.strategy.bisection(self.rows)

    def _boot(self, work, node):
        position = int(work.first.arms[0])
        self.booted.append(position)
        while left := self._left(work):
            origin = {"row_id": next(self._ids), "boot_id": work.server.id, "node": f"node{node}"}
            row = left[0].columns() | origin | {"status": "ok", "started_at": 1}
            row |= self.measure(left[0], position, node)
            self.rows[left[0].id] = validity_columns(row) | row if "point_id" in row else row

    def _left(self, work):
        wanted = [*self.strategy.points(work, self.rows), *self.strategy.evals(work, self.rows)]
        return [each for each in wanted if each.id not in self.rows]

    def _start_what_fits(self):
        held = {work.server.id for _, job in self._running for work in job}
        works = [work for work in self.strategy.works(self.rows) if work.server.id not in held]
        works, known = list(filter(self._left, works)), self.strategy.circumstances
        self.named |= {int(work.first.arms[0]) for work in works}
        for job in self.strategy.turns(works)[: len(self._free)]:
            self._running.append((self._free.pop(self._rng.randrange(len(self._free))), job))
            keys = {ServerKey(work.server.recipe_id, work.server.repeat) for work in job}
            known = replace(known, placed=known.placed | keys)
        self.strategy = replace(self.strategy, circumstances=known)
        self.most_at_once = max(self.most_at_once, len(self._running))
        return self._running


def bisect(world, commits=256):
    """Returns the outcome and the simulation."""
    simulation = Simulation(plan_over(commits, "concurrency=1"), world.measure, len(world.nodes))
    return simulation.run(), simulation


def is_right(outcome, world):
    """Whether it names each step, or brackets it as closely as the commits that cannot boot allow."""
    expected = set()
    for step in world.losses:
        first = last = step
        while first - 1 in world.broken:
            first -= 1
        while last in world.broken:
            last += 1
        expected.update(range(first, last + 1))
    return outcome["candidates"] == sorted(expected) and outcome["answer"] != "unconfirmed"
