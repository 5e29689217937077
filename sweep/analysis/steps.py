"""Finds the steps and drifts in series of measurements, learning the noise from the series themselves.

The values are logarithms, so that a difference is a relative change. See docs/reference/judging.md.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations, pairwise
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
_SHORTEST_DRIFT = 7  # in runs; with noise, a quicker one cannot be told from a step
_DRIFT_PENALTY = 4  # in variances: how much more than a step a drift must explain
_MOST_DRIFT_ENDS = 60  # the places at which a drift may start or end
_MEDIAN_GAP = 0.954  # between two normal values, in standard deviations


@dataclass(frozen=True)
class Step:
    index: int  # of the first value that left the old level
    before: float
    after: float
    noise: float
    lasted: bool  # False if only this one value departed
    stands: bool = False  # the series has not gone back since
    drift_end: int | None = None  # if the change was gradual, the index at which it was complete


@dataclass(frozen=True)
class _Stretch:
    """Values that stay at one level, or drift from one level to another."""

    size: int
    first: float
    last: float
    drift: tuple[int, int] | None = None  # where it leaves the first level, and where it reaches the last
    noise: float = 0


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
        short = len(kept) < ENOUGH_RUNS
        steps = self._lasting_steps(self._stretches(values[kept], cuts, short), kept, noise)
        return sorted([*steps, *outliers], key=lambda step: step.index)

    def _lasting_steps(
        self, stretches: list[_Stretch], indices: NDArray[np.intp], noise: float
    ) -> list[Step]:
        """`indices` gives each value's place in its series."""
        final, steps, start = stretches[-1], [], 0

        def stands(origin: _Stretch, after: float, before: float) -> bool:
            remaining = (final.last - before) * np.sign(after - before)
            return bool(remaining > max(self.margin, 3 * _error(origin.size, final.size, noise)))

        for previous, stretch in pairwise([None, *stretches]):
            assert stretch
            if previous and self._steps_between(previous, stretch, noise):
                before, after = previous.last, stretch.first
                steps.append(
                    Step(int(indices[start]), before, after, noise, True, stands(previous, after, before))
                )
            if stretch.drift:
                left, reached = (int(indices[start + place]) for place in stretch.drift)
                before, after = stretch.first, stretch.last
                steps.append(
                    Step(left, before, after, stretch.noise, True, stands(stretch, after, before), reached)
                )
            start += stretch.size
        return [*steps[:-1], *(replace(last, stands=True) for last in steps[-1:])]

    def _steps_between(self, first: _Stretch, second: _Stretch, noise: float) -> bool:
        """Two levels were cut apart by a test. A drift may simply run into its neighbour."""
        if not (first.drift or second.drift):
            return True
        return abs(second.first - first.last) > max(self.margin, 3 * noise)

    def _stretches(self, values: Values, cuts: list[int], short: bool) -> list[_Stretch]:
        """The cuts make a staircase of a drift. If it is no drift as a whole, its parts may still be."""
        if drift := self._drift(values, cuts, short):
            return [drift]
        means = [float(level.mean()) for level in np.split(values, cuts)]
        if not cuts:
            return [_Stretch(len(values), means[0], means[0])]
        n = int(np.abs(np.diff(means)).argmax())
        later_cuts = [cut - cuts[n] for cut in cuts[n + 1 :]]
        earlier, later = np.split(values, [cuts[n]])
        return self._stretches(earlier, cuts[:n], short) + self._stretches(later, later_cuts, short)

    def _drift(self, values: Values, cuts: list[int], short: bool) -> _Stretch | None:
        """The best straight slope between two levels, if it is significant and fits better than the cuts."""
        from scipy.special import stdtrit  # slow to import

        if len(values) < (3 if short else ENOUGH_RUNS):
            return None
        ends, ramps = _ramps(len(values))
        centred = values - values.mean()
        best = int(np.abs(ramps @ centred).argmax())
        start, end = ends[best]
        shape = np.clip((np.arange(len(values)) - start) / (end - start), 0, 1)
        total = float(centred @ shape / (shape.var() * len(values)))
        first = float(values.mean() - total * shape.mean())
        misfit = float(((values - first - total * shape) ** 2).sum())

        cuts = cuts or ([_best_cut(values)] if short else [])
        misfit_of_cuts = sum(level.var() * len(level) for level in np.split(values, cuts))
        freedom = len(values) - 2
        variance = min(misfit, misfit_of_cuts) / freedom
        if misfit + (_PENALTY * (1 - len(cuts)) + _DRIFT_PENALTY) * variance >= misfit_of_cuts:
            return None
        noise = math.sqrt(misfit / freedom)
        critical = _SHORT_CRITICAL if short else stdtrit(freedom, 1 - _ERROR_RATE / self.tests / 2)
        if abs(total) <= max(critical * noise / math.sqrt(shape.var() * len(values)), self._smallest(short)):
            return None
        return _Stretch(len(values), first, first + total, (start + 1, end), noise)

    def _smallest(self, short: bool) -> float:
        return max(self.margin, SINGLE_RUN_THRESHOLD if short else 1e-9)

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
            strengths = [
                abs(b.mean() - a.mean())
                / max(
                    (_SHORT_CRITICAL if short else critical) * _error(len(a), len(b), noise),
                    self._smallest(short),
                )
                for a, b in pairwise(levels)
            ]
            if min(strengths) > 1:
                break
            del cuts[int(np.argmin(strengths))]
        return cuts, noise


def _error(first: int, second: int, noise: float) -> float:
    """The standard error of the difference between the means of so many values."""
    return noise * math.sqrt(1 / first + 1 / second)


@lru_cache(maxsize=32)
def _ramps(size: int) -> tuple[list[tuple[int, int]], Values]:
    """The ends that a drift may have among so many values, and for each pair its shape, as a unit vector."""
    places = np.linspace(0, size - 1, min(size, _MOST_DRIFT_ENDS)).round().astype(int).tolist()
    ends = [(a, b) for a, b in combinations(places, 2) if b - a >= min(_SHORTEST_DRIFT, size - 1)]
    starts, stops = np.array(ends).T[:, :, np.newaxis]
    shapes = np.clip((np.arange(size) - starts) / (stops - starts), 0, 1)
    shapes -= shapes.mean(axis=1, keepdims=True)
    return ends, shapes / np.linalg.norm(shapes, axis=1, keepdims=True)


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
