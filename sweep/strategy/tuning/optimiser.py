"""Chooses the next candidate from the few that were measured, by two models.

Throughput is a Gaussian process in which each setting has an effect of its own, and settings also interact.
A dozen boots cannot tell how strong each effect is. So many hypotheses are drawn, and the model averages over
those that explain the measurements best.

A failure, such as running out of memory, is put down to a cause of one to three conditions, as in
"max-num-seqs is at least 512 and tp is at most 2". A cause is possible only if it holds for no candidate that
worked. Simple causes, and those that explain several failures, count for more.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, product

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, softmax

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_NUMBER = re.compile(r"-?\d*\.?\d+([eE][-+]?\d+)?")
_HYPOTHESES = 300
_HYPOTHESES_KEPT = 16
_ODDS_BY_CONDITIONS = {1: 0.3, 2: 1.0, 3: 0.3}
_ODDS_FOR_EACH_FAILURE = 4.0
_ODDS_OF_A_ONE_OFF = 0.05

Mask = NDArray[np.bool_]
_WORTH_A_BOOT = 0.15  # the chance of working


@dataclass(frozen=True)
class Dimension:
    """One setting in which candidates differ: an axis, the grid's row, or the number of GPUs."""

    name: str
    values: list[str]  # the numbers in rising order, and then the names
    ordered: int  # how many of the values lie on a scale; two numbers alone are treated as names
    levels: Indices  # for each candidate, the place of its value in `values`

    def similarity(self, reach: Floats) -> Floats:
        """For each reach, how alike any two values are taken to be, from 0 to 1.

        Numbers are alike if they are neighbours, and a longer reach means a smoother curve. Names never are.
        """
        alike = np.tile(np.eye(len(self.values)), (len(reach), 1, 1))
        places = np.linspace(0, 1, self.ordered)
        distance = 5**0.5 * np.abs(places[:, None] - places) / reach[:, None, None]
        alike[:, : self.ordered, : self.ordered] = (1 + distance + distance**2 / 3) * np.exp(-distance)
        return alike


def dimensions_of(candidates: Sequence[Mapping[str, str]]) -> list[Dimension]:
    """A setting that only renames an earlier one, as `row` may rename `gpus`, is left out."""
    dimensions: dict[tuple[int, ...], Dimension] = {}
    for name in candidates[0]:
        column = [each[name] for each in candidates]
        first_seen = {value: place for place, value in enumerate(dict.fromkeys(column))}
        numbers = sorted(filter(_NUMBER.fullmatch, first_seen), key=float)
        places = {value: place for place, value in enumerate(dict.fromkeys([*numbers, *column]))}
        levels = np.array([places[value] for value in column])
        dimension = Dimension(name, list(places), len(numbers) if len(numbers) > 2 else 0, levels)
        dimensions.setdefault(tuple(first_seen[value] for value in column), dimension)
    return list(dimensions.values())


class Hypotheses:
    """Seeded draws of how much each setting matters, how much they interact, and how noisy a boot is."""

    def __init__(self, dimensions: Sequence[Dimension], seed: int) -> None:
        rng = np.random.default_rng(seed)

        def around(typical: float, spread: float) -> Floats:
            return rng.lognormal(np.log(typical), spread, _HYPOTHESES)

        effects = [around(0.18, 1.0) ** 2 for _ in dimensions]
        # The reach is short, because throughput often peaks at a middle value and falls steeply beside it.
        self._kernels = [
            (dimension.levels, effect[:, None, None] * _centred(dimension.similarity(around(0.5, 0.4))))
            for dimension, effect in zip(dimensions, effects, strict=True)
        ]
        self._interaction = around(0.2, 1.1) ** 2 / np.mean(effects, axis=0)
        self._noise = around(0.012, 0.5) ** 2
        self.power = rng.uniform(0.01, 1, (_HYPOTHESES, 1))  # effects multiply near 0, and add up at 1
        self.candidates = np.arange(len(dimensions[0].levels))

    def covariance(self, chosen: Indices, left: Indices, right: Indices) -> Floats:
        """Under each chosen hypothesis, between the candidates that `left` and `right` pair up."""
        interaction = self._interaction[chosen].reshape(-1, *[1] * left.ndim)
        total = np.ones(1)
        for levels, kernel in self._kernels:
            total = total * (1 + interaction * kernel[chosen][:, levels[left], levels[right]])
        return np.asarray((total - 1) / interaction + 1)  # the last 1 allows for an unknown overall level

    def among_boots(self, chosen: Indices, booted: Indices) -> Floats:
        noise = self._noise[chosen, None, None] * np.eye(len(booted))
        return self.covariance(chosen, booted[:, None], booted) + noise


class ThroughputModel:
    def __init__(self, hypotheses: Hypotheses, scores: Mapping[int, float]) -> None:
        self._hypotheses, self._measured = hypotheses, np.array(list(scores))
        logs = np.log(np.array(list(scores.values())) / max(scores.values()))
        targets = np.expm1(hypotheses.power * logs) / hypotheses.power  # the Box-Cox transform
        factor = np.linalg.cholesky(hypotheses.among_boots(np.arange(_HYPOTHESES), self._measured))
        misfit = np.linalg.solve(factor, targets[..., None])[..., 0] ** 2 / 2
        evidence = (hypotheses.power * logs - misfit - np.log(factor.diagonal(axis1=1, axis2=2))).sum(axis=1)
        self._kept = np.argsort(-evidence)[:_HYPOTHESES_KEPT]
        self._weights = softmax(evidence[self._kept])
        self._means = (targets[self._kept, :, None] * self._influence(self._measured)[0]).sum(axis=1)

    def expected_improvement(self, pending: Sequence[int]) -> Floats:
        """A pending candidate is taken to score as predicted, so that parallel trials are not all alike."""
        known, everyone = np.array([*self._measured, *pending]), self._hypotheses.candidates
        influence, between = self._influence(known)
        variance = self._hypotheses.covariance(self._kept, everyone, everyone) - (influence * between).sum(1)
        spread = np.sqrt(np.maximum(variance, 1e-12))
        lead = (self._means - self._means[:, known].max(axis=1, keepdims=True)) / spread
        density = np.exp(-(lead**2) / 2) / np.sqrt(2 * np.pi)
        return np.asarray(self._weights @ (spread * (lead * ndtr(lead) + density)))

    def _influence(self, known: Indices) -> tuple[Floats, Floats]:
        """The weight of each known candidate in each prediction, and the covariance of the two."""
        between = self._hypotheses.covariance(self._kept, known[:, None], self._hypotheses.candidates)
        among_known = self._hypotheses.among_boots(self._kept, known)
        return np.asarray(np.linalg.solve(among_known, between), np.float64), between


def _centred(similarity: Floats) -> Floats:
    """Makes a setting's effects sum to zero over its values, which keeps them apart from interactions."""
    similarity = similarity - similarity.mean(axis=1, keepdims=True)
    return np.asarray(similarity - similarity.mean(axis=2, keepdims=True))


def chance_of_working(dimensions: Sequence[Dimension], worked: list[int], failed: list[int]) -> Floats:
    chance = np.ones(len(dimensions[0].levels))
    for failure in failed:
        blamed, total = np.zeros_like(chance), _ODDS_OF_A_ONE_OFF
        for holds, odds in _causes(dimensions, failure):
            if not holds[worked].any():
                weight = odds * _ODDS_FOR_EACH_FAILURE ** (int(holds[failed].sum()) - 1)
                blamed, total = blamed + weight * holds, total + weight
        chance = np.minimum(chance, 1 - blamed / total)
    return chance


def _causes(dimensions: Sequence[Dimension], failure: int) -> Iterator[tuple[Mask, float]]:
    """Each cause that holds for this candidate: all the candidates that it holds for, and its odds."""
    conditions = [_conditions(dimension, failure) for dimension in dimensions]
    for size, odds in _ODDS_BY_CONDITIONS.items():
        causes = [parts for chosen in combinations(conditions, size) for parts in product(*chosen)]
        yield from ((np.logical_and.reduce(parts), odds / len(causes)) for parts in causes)


def _conditions(dimension: Dimension, failure: int) -> list[Mask]:
    levels, own = dimension.levels, dimension.levels[failure]
    on_scale = levels < dimension.ordered
    sides = [on_scale & (levels >= own), levels <= own] if on_scale[failure] else [levels == own]
    return [side for side in sides if not side.all()]


class Optimiser:
    """Each candidate maps the same settings to its own values. The models know it by its index."""

    def __init__(self, candidates: Mapping[str, Mapping[str, str]], seed: int) -> None:
        self._names = list(candidates)
        self._indices = {name: index for index, name in enumerate(self._names)}
        self._dimensions = dimensions_of(list(candidates.values()))
        self._hypotheses = Hypotheses(self._dimensions, seed)
        self._tie_breaks = np.random.default_rng(seed).uniform(1, 1.001, len(candidates))
        self._cached_fit = lru_cache(maxsize=2)(self._fit)

    def choose(
        self,
        scores: Mapping[str, float],
        failed: Collection[str],
        pending: Collection[str],
        ruled_out: Collection[str],
    ) -> str:
        """The candidate with the highest expected improvement, allowing for its chance of failing.

        Scores are positive. The pending candidates have yet to give a result.
        """
        indexed = tuple(sorted((self._indices[name], score) for name, score in scores.items()))
        model, chances = self._cached_fit(indexed, tuple(self._sorted_indices(failed)))
        running = self._sorted_indices(pending)
        if running and not scores:  # any one score gives a flat model, which spreads the trials out
            model = ThroughputModel(self._hypotheses, {running[0]: 1})
        # A candidate that fails looks ever better, as no score contradicts it. So its chance counts twice,
        # and the unlikely ones go last.
        gain = model.expected_improvement(running) * chances**2
        promise = np.where(chances < _WORTH_A_BOOT, chances - 1, gain) * self._tie_breaks
        promise[self._sorted_indices(ruled_out)] = -np.inf
        return self._names[promise.argmax()]

    def _fit(
        self, scores: tuple[tuple[int, float], ...], failed: tuple[int, ...]
    ) -> tuple[ThroughputModel, Floats]:
        chances = chance_of_working(self._dimensions, [index for index, _ in scores], list(failed))
        return ThroughputModel(self._hypotheses, dict(scores) or {0: 1}), chances

    def _sorted_indices(self, names: Collection[str]) -> list[int]:
        """The order in which the results came makes no difference."""
        return sorted(self._indices[name] for name in names)
