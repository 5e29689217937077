"""Spends a tuning run's budget: on trials that fill the cluster, and at the end on confirming the leader."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from math import ceil

from sweep.config.run import Config
from sweep.plan.tuning import confirming_boots
from sweep.strategy.grid import ServerKey
from sweep.strategy.tuning.standings import Standings


@dataclass(frozen=True)
class NextBoots:
    standings: Standings
    config: Config
    gpus: int

    @property
    def budget(self) -> int:
        return self.config.tune.boots or 0

    @cached_property
    def keys(self) -> list[ServerKey]:
        """Trials come first, until only the boots for confirming are left. Those wait for the last trial."""
        standings, start = self.standings, self.standings.candidates.start
        of_leader, of_start = confirming_boots(self.budget)
        baseline = standings.trials.get(start)
        has_no_score = baseline and baseline.is_over and not baseline.score
        for_start = [] if has_no_score else self._repeats(start, of_start)
        unspent = max(self.budget - standings.spent, 0)
        trials = list(islice(self._trials(), max(unspent - of_leader - len(for_start), 0)))
        if trials or not all(trial.is_over for trial in standings.trials.values()):
            return [ServerKey(name, 0) for name in trials]
        if standings.leader is None:  # there is nothing to confirm, so the search may as well go on
            return [ServerKey(name, 0) for name in islice(self._trials(), unspent)]
        if standings.leader == start:
            return []
        wanted = self._repeats(standings.leader, of_leader) + for_start
        return sorted(wanted, key=lambda key: key.repeat)[:unspent]  # in turns, in case the speed drifts

    def _repeats(self, recipe_id: str, count: int) -> list[ServerKey]:
        keys = (ServerKey(recipe_id, repeat) for repeat in range(1, count + 1))
        return [key for key in keys if key not in self.standings.boots]

    def _trials(self) -> Iterator[str]:
        """As many as it takes to fill the cluster.

        The first may be too wide for the GPUs that are free. It then waits for them, since narrow trials
        would otherwise keep it out for ever. The others are chosen from those that fit beside it.
        """
        trials, candidates = self.standings.trials, self.standings.candidates
        pending = [name for name, trial in trials.items() if not trial.is_over]
        running, known = len(pending), candidates.settings
        free = max(self.gpus, 1) - sum(map(self._width, pending))
        while free > 0 and len(pending) < (self.config.tune.parallel or self.budget):
            ruled_out = {name for name in (*trials, *pending) if name in known}
            if len(pending) > running:
                ruled_out.update(name for name in known if self._width(name) > free)
            if candidates.start not in (*trials, *pending):
                choice = candidates.start
            elif len(ruled_out) < len(known):
                choice = self.standings.optimiser.ask([name for name in pending if name in known], ruled_out)
            else:
                return
            yield choice
            pending.append(choice)
            free -= self._width(choice)

    def _width(self, recipe_id: str) -> int:
        """How many GPUs a candidate keeps from others."""
        [gpu_type] = self.config.hardware.values()
        share = max(gpu_type.gpus_per_node, 1) if self.config.exclusive else 1
        gpus = self.standings.candidates.work(ServerKey(recipe_id, 0)).server.gpus
        return ceil((gpus or 1) / share) * share
