"""What a candidate is likely to score, going by those that were measured.

One thing is known before any boot: throughput rises with the batch, ever more slowly. Each hypothesis has its
own such curve, so what one candidate shows of its batch carries over to all that will run the same batch.

Under latency limits a score jumps, as one load or another meets them. Throughput and latency do not, so there
each load of each candidate is predicted on its own.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from sweep.strategy.tuning.process import (
    HYPOTHESES,
    Dimension,
    Floats,
    Hypotheses,
    Indices,
    Posterior,
    around,
)

_USUAL_EFFECT = 0.18
_SIDE_EFFECT = 0.03  # of a setting whose job is to make room, beyond what it does to the batch
_BATCH_EFFECT = 0.1  # beyond its curve
_LEVELS_A_DOUBLING = 4
_ALL = np.arange(HYPOTHESES)
_QUADRATURE = ((-(3**0.5), 1 / 6), (0, 2 / 3), (3**0.5, 1 / 6))  # of a normal distribution


@dataclass(frozen=True)
class Batch:
    """What one data-parallel rank of a candidate should be doing under one load."""

    running: float
    waiting: float = 0
    gpus: float = 1


class Reading(NamedTuple):
    speed: float
    strain: float  # the highest ratio of a latency to its limit


class ThroughputPrior:
    """`sizing` names the settings that do little but make room. Room `may_be_unused` if the load can fall."""

    def __init__(
        self,
        dimensions: Sequence[Dimension],
        batches: Floats,
        sizing: Collection[str],
        seed: int,
        *,
        may_be_unused: bool,
    ) -> None:
        rng = np.random.default_rng(seed)
        effects = [_SIDE_EFFECT if each.name in sizing else _USUAL_EFFECT for each in dimensions]
        self.hypotheses = Hypotheses(*_with_batch(dimensions, effects, batches), rng)
        self.power = rng.uniform(0.01, 1, (HYPOTHESES, 1))  # effects multiply near 0, and add up at 1
        self._batches = batches / batches.max()
        self._half_speed = around(rng, 0.3, 1.0)[:, None]
        self._useful = (
            np.minimum(around(rng, 0.5, 1.5), 1)[:, None] if may_be_unused else np.ones((HYPOTHESES, 1))
        )

    def trend(self, chosen: Indices, candidates: Indices) -> Floats:
        """What the batch alone would give, on the scale of the transformed scores."""
        batches = np.minimum(self._batches[candidates] / self._useful[chosen], 1)
        half = self._half_speed[chosen]
        return _box_cox(np.log(batches * (1 + half) / (batches + half)), self.power[chosen])


class ThroughputModel:
    def __init__(self, prior: ThroughputPrior, scores: Mapping[int, float]) -> None:
        self._measured, self._top = np.array(list(scores)), max(scores.values())
        logs = np.log(np.array(list(scores.values())) / self._top)
        targets = _box_cox(logs, prior.power) - prior.trend(_ALL, self._measured)
        self._fit = Posterior(prior.hypotheses, self._measured, targets, prior.power * logs)
        self._power = prior.power[self._fit.kept]
        self._means = self._fit.means + prior.trend(self._fit.kept, prior.hypotheses.candidates)

    def expected_improvement(self, pending: Sequence[int]) -> Floats:
        """A pending candidate is taken to score as predicted, so that parallel trials are not all alike."""
        known = np.array([*self._measured, *pending])
        best = self._means[:, known].max(axis=1, keepdims=True)
        return self._improvement(best, best, self._fit.spreads(known))

    def improvement_within_limits(
        self, pending: Sequence[int], met: Sequence[int], needed: tuple[Floats, Floats]
    ) -> Floats:
        """A speed counts only if it is above what is `needed`: the mean and the spread of its logarithm."""
        spreads = self._fit.spreads(np.array([*self._measured, *pending]))
        bars = [_box_cox(needed[0] + z * needed[1] - np.log(self._top), self._power) for z, _ in _QUADRATURE]
        counts = np.zeros_like(self._means, bool)
        counts[:, list(pending)] = (self._means > bars[1])[:, list(pending)]
        counts[:, list(met)] = True
        floor = self._means.min(axis=1, keepdims=True)
        best = np.where(counts, self._means, floor).max(axis=1, keepdims=True)
        gains = [self._improvement(best, np.maximum(bar, best), spreads) for bar in bars]
        return np.asarray(np.average(gains, axis=0, weights=[weight for _, weight in _QUADRATURE]))

    def _improvement(self, best: Floats, bar: Floats, spreads: Floats) -> Floats:
        lead = (self._means - bar) / spreads
        density = np.exp(-(lead**2) / 2) / np.sqrt(2 * np.pi)
        return np.asarray(self._fit.weights @ ((self._means - best) * ndtr(lead) + spreads * density))


class LoadModel:
    """Predicts each load of each candidate: its speed, and the speed at which it would just meet the limits.

    Latency falls as speed rises, so the second is a reading's speed times its strain. By Little's law it is
    in proportion to the batch for each GPU. A queue raises it too, if a limit counts the wait.
    """

    def __init__(
        self,
        dimensions: Sequence[Dimension],
        owners: Indices,
        batches: Sequence[Batch],
        sizing: Collection[str],
        seed: int,
    ) -> None:
        """Each load has a batch, and the index of the candidate that owns it."""
        self._owners = owners
        dimensions = [replace(each, levels=each.levels[owners]) for each in dimensions]
        running = np.array([batch.running for batch in batches], float)
        self._prior = ThroughputPrior(dimensions, running, sizing, seed, may_be_unused=False)
        rng = np.random.default_rng([seed, 1])
        effects = [_SIDE_EFFECT] * len(dimensions)
        self._needs = Hypotheses(*_with_batch(dimensions, effects, running), rng, noise=(0.03, 1.2))
        self._log_shares = np.log(running / [batch.gpus for batch in batches])
        self._queues = np.array([batch.waiting for batch in batches]) / running
        self._queue_costs = around(rng, 1, 5)[:, None]  # none for TPOT, 1 for E2EL, and hundreds for TTFT
        self._cached_fit = lru_cache(2)(self._fit)

    def expected_improvement(self, readings: Mapping[int, Reading], pending: Sequence[int]) -> Floats:
        """For each candidate, that of its most promising load. `pending` holds candidates, not loads."""
        model, needed = self._cached_fit(tuple(sorted(readings.items())))
        met = [load for load, reading in readings.items() if reading.strain <= 1]
        loads = np.flatnonzero(np.isin(self._owners, pending)).tolist()
        gains = np.zeros(self._owners.max() + 1)
        np.maximum.at(gains, self._owners, model.improvement_within_limits(loads, met, needed))
        return gains

    def _fit(
        self, readings: tuple[tuple[int, Reading], ...]
    ) -> tuple[ThroughputModel, tuple[Floats, Floats]]:
        speeds = {load: reading.speed for load, reading in readings}
        return ThroughputModel(self._prior, speeds), self._needed(dict(readings))

    def _needed(self, readings: Mapping[int, Reading]) -> tuple[Floats, Floats]:
        measured = np.array(list(readings))
        logs = np.log([reading.speed * reading.strain for reading in readings.values()])
        targets = logs - self._trend(_ALL, measured)
        level = targets.mean(axis=1, keepdims=True)
        fit = Posterior(self._needs, measured, targets - level)
        means = fit.means + level[fit.kept] + self._trend(fit.kept, self._needs.candidates)
        mean = fit.weights @ means
        return mean, np.sqrt(fit.weights @ (fit.spreads(measured) ** 2 + (means - mean) ** 2))

    def _trend(self, chosen: Indices, loads: Indices) -> Floats:
        return np.asarray(self._log_shares[loads] + np.log1p(self._queue_costs[chosen] * self._queues[loads]))


def _box_cox(logs: Floats, power: Floats) -> Floats:
    return np.asarray(np.expm1(power * logs) / power)


def _with_batch(
    dimensions: Sequence[Dimension], effects: Sequence[float], batches: Floats
) -> tuple[Sequence[Dimension], Sequence[float]]:
    if not np.ptp(batches):
        return dimensions, effects
    levels = np.round(_LEVELS_A_DOUBLING * np.log2(batches / batches.min())).astype(np.intp)
    count = int(levels.max()) + 1
    return [*dimensions, Dimension("batch", list(map(str, range(count))), count, levels)], [
        *effects,
        _BATCH_EFFECT,
    ]
