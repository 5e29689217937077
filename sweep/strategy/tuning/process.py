"""A Gaussian process in which each setting has an effect of its own, and settings also interact.

A dozen boots cannot tell how strong each effect is. So many hypotheses are drawn, and the process averages
over those that explain the measurements best.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

HYPOTHESES = 300
_HYPOTHESES_KEPT = 16
_NUMBER = re.compile(r"-?\d*\.?\d+([eE][-+]?\d+)?")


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


def around(rng: np.random.Generator, typical: float, spread: float) -> Floats:
    """One value for each hypothesis."""
    return rng.lognormal(np.log(typical), spread, HYPOTHESES)


class Hypotheses:
    """Draws of how much each setting matters, how much they interact, and how noisy a boot is."""

    def __init__(
        self,
        dimensions: Sequence[Dimension],
        typical_effects: Sequence[float],
        rng: np.random.Generator,
        noise: tuple[float, float] = (0.012, 0.5),
    ) -> None:
        effects = [around(rng, typical, 1.0) ** 2 for typical in typical_effects]
        # The reach is short, because throughput often peaks at a middle value and falls steeply beside it.
        self._kernels = [
            (dimension.levels, effect[:, None, None] * _centred(dimension.similarity(around(rng, 0.5, 0.4))))
            for dimension, effect in zip(dimensions, effects, strict=True)
        ]
        self._interaction = around(rng, 0.2, 1.1) ** 2 / np.mean(effects, axis=0)
        self._noise = around(rng, *noise) ** 2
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


def _centred(similarity: Floats) -> Floats:
    """Makes a setting's effects sum to zero over its values, which keeps them apart from interactions."""
    similarity = similarity - similarity.mean(axis=1, keepdims=True)
    return np.asarray(similarity - similarity.mean(axis=2, keepdims=True))


class Posterior:
    """What the measurements say of every candidate, under each of the hypotheses that are `kept`.

    `targets` has a row for each hypothesis, which `log_slopes` makes comparable if their scales differ.
    """

    def __init__(
        self, hypotheses: Hypotheses, measured: Indices, targets: Floats, log_slopes: Floats | float = 0
    ) -> None:
        self._hypotheses = hypotheses
        factor = np.linalg.cholesky(hypotheses.among_boots(np.arange(HYPOTHESES), measured))
        misfit = np.linalg.solve(factor, targets[..., None])[..., 0] ** 2 / 2
        evidence = (log_slopes - misfit - np.log(factor.diagonal(axis1=1, axis2=2))).sum(axis=1)
        self.kept = np.argsort(-evidence)[:_HYPOTHESES_KEPT]
        self.weights = softmax(evidence[self.kept])
        self.means = (targets[self.kept, :, None] * self._influence(measured)[0]).sum(axis=1)

    def spreads(self, known: Indices) -> Floats:
        """The standard deviations once these candidates are measured, whatever they turn out to give."""
        influence, between = self._influence(known)
        everyone = self._hypotheses.candidates
        variance = self._hypotheses.covariance(self.kept, everyone, everyone) - (influence * between).sum(1)
        return np.asarray(np.sqrt(np.maximum(variance, 1e-12)))

    def _influence(self, known: Indices) -> tuple[Floats, Floats]:
        """The weight of each known candidate in each prediction, and the covariance of the two."""
        between = self._hypotheses.covariance(self.kept, known[:, None], self._hypotheses.candidates)
        among_known = self._hypotheses.among_boots(self.kept, known)
        return np.asarray(np.linalg.solve(among_known, between), np.float64), between
