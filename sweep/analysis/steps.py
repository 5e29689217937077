"""Finds the steps in series of measurements, learning the noise from the series themselves.

The values are logarithms, so that a difference is a relative change. docs/history.md has the method.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median, median_low

import numpy as np
from numpy.typing import NDArray

from sweep.analysis.statistics import SINGLE_RUN_THRESHOLD

Values = NDArray[np.float64]

ENOUGH_RUNS = 8  # fewer say too little about the noise, so a fixed threshold applies
_ERROR_RATE = 0.01  # below the promised 5%, because real noise is not quite normal
_SHORT_CRITICAL = 4  # standard errors
_PENALTY = 12  # in variances: what a cut must explain before it is tested at all
_ENOUGH_SERIES = 5  # for their typical noise to add to what one series says of its own
_MEDIAN_GAP = 0.954  # between two normal values, in standard deviations


@dataclass(frozen=True)
class Step:
    index: int  # of the first value at the new level
    before: float
    after: float
    noise: float
    lasted: bool  # False if only this one value departed
    stands: bool = False  # the series has not gone back since


def find_steps(all_series: Sequence[Sequence[float]], margin: float) -> list[list[Step]]:
    """The steps of each series, in order. A step must be significant, and larger than `margin`."""
    noises = [_rough_noise(values) for values in all_series if len(values) > 2]
    tests = sum(len(values) - 1 for values in all_series)
    test = _Test(median(noises) if noises else 0, len(noises) >= _ENOUGH_SERIES, max(tests, 1), margin)
    return [test.steps(np.array(values)) if len(values) > 1 else [] for values in all_series]


@dataclass(frozen=True)
class _Test:
    typical_noise: float
    pooled: bool
    tests: int
    margin: float

    def steps(self, values: Values) -> list[Step]:
        """Outliers are set aside first, so that the runs on either side of one form a single level."""
        kept, outliers = np.arange(len(values)), []
        while True:
            cuts, noise = self._significant_cuts(values[kept])
            levels = np.split(values[kept], cuts)
            means = [float(level.mean()) for level in levels]
            lone = [
                n
                for n in range(1, len(cuts))
                if len(levels[n]) == 1 and (means[n] - means[n - 1]) * (means[n + 1] - means[n]) < 0
            ]
            if not lone:
                break
            n = max(lone, key=lambda n: abs(2 * means[n] - means[n - 1] - means[n + 1]))
            outliers.append(Step(int(kept[cuts[n - 1]]), means[n - 1], means[n], noise, lasted=False))
            kept = np.delete(kept, cuts[n - 1])
        steps = []
        for n, cut in enumerate(cuts):
            remaining = (means[-1] - means[n]) * np.sign(means[n + 1] - means[n])
            stands = cut == cuts[-1] or remaining > max(self.margin, 3 * _error(levels[n], levels[-1], noise))
            steps.append(Step(int(kept[cut]), means[n], means[n + 1], noise, True, bool(stands)))
        return sorted([*steps, *outliers], key=lambda step: step.index)

    def _significant_cuts(self, values: Values) -> tuple[list[int], float]:
        """Proposes cuts generously, then drops the weakest until every one passes its t-test."""
        from scipy.special import stdtrit  # slow to import

        short, noise = len(values) < ENOUGH_RUNS, self.typical_noise
        cuts = [_best_cut(values)] if short else _partition(values, max(_rough_noise(values), noise))
        while cuts:
            levels = np.split(values, cuts)
            freedom = max(len(values) - len(levels), 1)
            own = math.sqrt(sum(level.var() * len(level) for level in levels) / freedom)
            noise = max(own, self.typical_noise)
            critical = stdtrit(freedom * (1 + self.pooled), 1 - _ERROR_RATE / self.tests / 2)
            smallest = max(self.margin, SINGLE_RUN_THRESHOLD * short)
            strengths = [
                abs(b.mean() - a.mean())
                / max((_SHORT_CRITICAL if short else critical) * _error(a, b, noise), smallest, 1e-9)
                for a, b in pairwise(levels)
            ]
            if min(strengths) > 1:
                break
            del cuts[int(np.argmin(strengths))]
        return cuts, noise


def _error(first: Values, second: Values, noise: float) -> float:
    return noise * math.sqrt(1 / len(first) + 1 / len(second))


def _rough_noise(values: Sequence[float] | Values) -> float:
    """From the median gap between neighbours, which a few steps hardly move."""
    return float(median_low(np.abs(np.diff(values)).tolist())) / _MEDIAN_GAP


def _best_cut(values: Values) -> int:
    return min(
        range(1, len(values)), key=lambda cut: sum(part.var() * len(part) for part in np.split(values, [cut]))
    )


def _partition(values: Values, noise: float) -> list[int]:
    """The cuts that minimise the squared error plus a penalty for each (optimal partitioning)."""
    sums = np.concatenate([[0], np.cumsum(values - values.mean())])
    places = np.arange(len(sums))
    explained = np.subtract.outer(sums, sums) ** 2 / np.maximum(np.subtract.outer(places, places), 1)
    gains = explained - _PENALTY * max(noise, 1e-6) ** 2
    best, starts = np.zeros(len(sums)), [0]
    for end in range(1, len(sums)):
        totals = best[:end] + gains[end, :end]
        starts.append(int(totals.argmax()))
        best[end] = totals[starts[-1]]
    cuts = [len(values)]
    while cut := starts[cuts[-1]]:
        cuts.append(cut)
    return cuts[:0:-1]
