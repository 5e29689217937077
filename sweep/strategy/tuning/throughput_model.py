"""Predicts each candidate's throughput from the few that were measured.

The model is a Gaussian process in which each setting has an effect of its own, and settings also interact.
A dozen boots cannot tell how strong each effect is. So many hypotheses are drawn, and the model averages over
those that explain the measurements best.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import ndtr, softmax

from sweep.strategy.tuning.space import Dimension, Floats, Indices

_HYPOTHESES = 300
_HYPOTHESES_KEPT = 16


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
