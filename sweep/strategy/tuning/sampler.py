"""An Optuna sampler for a finite list of candidates, of which only a dozen or so can be tried.

Optuna's TPE needs many more trials than that, and its Gaussian process needs torch.
"""

from collections.abc import Collection, Mapping
from copy import copy
from functools import lru_cache, partial
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from sweep.strategy.tuning.belief import Belief
from sweep.strategy.tuning.space import dimensions_of
from sweep.strategy.tuning.throughput_model import Hypotheses

CANDIDATE = "candidate"  # the study's one parameter: a place in the list, since not every combination exists


class Sampler(BaseSampler):
    def __init__(self, candidates: Mapping[str, Mapping[str, str]], seed: int) -> None:
        self.names = list(candidates)
        self.places = {name: place for place, name in enumerate(self.names)}
        self.space: dict[str, BaseDistribution] = {CANDIDATE: IntDistribution(0, len(candidates) - 1)}
        dimensions = dimensions_of(list(candidates.values()))
        self._belief = lru_cache(maxsize=2)(partial(Belief, dimensions, Hypotheses(dimensions, seed)))
        self._tie_breaks = np.random.default_rng(seed).uniform(1, 1.001, len(candidates))
        self._ruled_out: list[int] = []

    def without(self, names: Collection[str]) -> "Sampler":
        narrower = copy(self)
        narrower._ruled_out = [self.places[name] for name in names]
        return narrower

    def belief(self, scores: Mapping[str, float], failed: Collection[str]) -> Belief:
        """The order in which the results came makes no difference."""
        by_place = sorted((self.places[name], score) for name, score in scores.items())
        return self._belief(tuple(by_place), tuple(sorted(self.places[name] for name in failed)))

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> int:
        def trials(state: TrialState) -> dict[str, Any]:
            found = study.get_trials(deepcopy=False, states=[state])
            return {self.names[each.params[CANDIDATE]]: each.value for each in found if each.params}

        pending = sorted(self.places[name] for name in trials(TrialState.RUNNING))
        belief = self.belief(trials(TrialState.COMPLETE), trials(TrialState.FAIL))
        promise = belief.promise(pending) * self._tie_breaks
        promise[self._ruled_out] = -np.inf
        return int(promise.argmax())

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}
