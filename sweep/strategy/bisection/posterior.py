"""How likely each position is to be where the loss came, and which boot would tell the most."""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from sweep.analysis.rows import grouped

Floats = NDArray[np.float64]

# These are all on the scale of `Reading.level`. Each is unknown, and is summed over.
_NOISES = np.array([0.1, 0.16, 0.25, 0.4, 0.65, 1])  # between two boots on the same GPUs
_HEIGHTS = np.array([0.65, 0.8, 0.93, 1.05, 1.25])  # of a single step, as the ends were measured with noise
_PLATEAUS = np.array([0.25, 0.42, 0.58, 0.75, 1.6])  # or as many levels between two steps
_OFFSETS = np.arange(-1.5, 1.51, 0.1)  # of a set of GPUs, around what its own readings suggest
_USUAL_OFFSET = 0.4

_TWO_STEPS = 0.2  # the chance that the loss did not come all at once
_WILD = 0.005  # the density of a reading that has nothing to do with its revision
_MIN_GAIN = 0.1  # in nats; a boot that would tell less is not worth running beside others


class Reading(NamedTuple):
    position: int
    level: float  # 0 is the good end's and 1 is the bad end's
    gpus: Hashable  # readings that share this share an offset


class Posterior:
    """The step is after `good`, and no later than `bad`.

    No reading rules a position out, so later ones can outvote a wrong one. Each set of GPUs may be faster
    or slower than the others by any amount, so what counts most is how its own readings differ.
    """

    def __init__(self, good: int, bad: int, readings: Sequence[Reading], skipped: Collection[int]) -> None:
        self._good, self._bad, self._skipped = good, bad, skipped
        self._measured = sorted({good, bad, *(reading.position for reading in readings)})
        self._times_read = np.bincount([reading.position for reading in readings], minlength=bad + 1)
        # No reading tells apart the positions that lie between two measured ones.
        edges = np.array(self._measured)
        by_gpus = grouped(readings, lambda reading: reading.gpus).values()
        fit = np.sum([_log_likelihood(own, edges[1:]) for own in by_gpus], axis=0)
        chances = _chances(fit, np.diff(edges))
        self._cumulative: Floats = np.concatenate([[0], np.cumsum(chances)])

    def chance(self, before: int, after: int) -> float:
        """That the step is after `before`, and no later than `after`."""
        return float(self._cumulative[after - self._good] - self._cumulative[before - self._good])

    def likeliest(self) -> tuple[int, int]:
        """The likeliest two neighbours, where only skipped positions may lie between them."""
        usable = self._usable()
        index = int(np.diff(self._cumulative[usable - self._good]).argmax())
        return int(usable[index]), int(usable[index + 1])

    def bracket(self, chance: float) -> tuple[int, int]:
        """The nearest two measured positions that have the step between them with this chance."""
        spans = [(a, b) for a in self._measured for b in self._measured if self.chance(a, b) >= chance]
        return min(spans, key=lambda span: span[1] - span[0])

    def next_probes(self, most: int, running: Collection[int]) -> list[int]:
        chosen: list[int] = []
        while len(chosen) < most and (position := self._next_probe([*running, *chosen])) is not None:
            chosen.append(position)
        return chosen

    def _next_probe(self, running: Collection[int]) -> int | None:
        """The position that best divides what those which are running leave open."""
        inner = self._usable()[1:-1]
        if not len(inner):
            return None
        cuts = np.array(sorted({self._good, self._bad, *(p for p in running if self._good < p < self._bad)}))
        right = np.searchsorted(cuts, inner)
        low, here, high = (self._cumulative[p - self._good] for p in (cuts[right - 1], inner, cuts[right]))
        gains = (entr(here - low) + entr(high - here) - entr(high - low)) * self._chance_of_booting(inner)
        gains /= 1 + self._times_read[inner]  # each further boot of one position tells less
        if running and gains.max() < _MIN_GAIN:
            return None
        return int(inner[gains.argmax()])

    def _usable(self) -> NDArray[np.int64]:
        return np.setdiff1d(np.arange(self._good, self._bad + 1), list(self._skipped)).astype(np.int64)

    def _chance_of_booting(self, positions: NDArray[np.int64]) -> Floats:
        """A build that is broken tends to stay so for a while."""
        tried = sorted({*self._measured, *self._skipped})
        nearness = np.interp(positions, tried, [position in self._skipped for position in tried])
        return np.asarray(1 - 0.75 * nearness**4)


def _chances(fit: Floats, sizes: NDArray[np.int64]) -> Floats:
    """For each position. `sizes` are those of the stretches between measured positions.

    Of two steps it follows the one whose place is better known. The other may be small, or only noise.
    """
    prior = np.diag((1 - _TWO_STEPS) * sizes)
    prior += np.triu(np.outer(sizes, sizes), 1) * 2 * _TWO_STEPS / sizes.sum()
    fit = np.where(prior[:, :, None, None] > 0, fit, -np.inf)
    weights = np.exp(fit - fit.max()).sum(axis=(2, 3)) * prior  # by the first step and the last
    first, last = (np.repeat(weights.sum(axis=axis) / weights.sum() / sizes, sizes) for axis in (1, 0))
    return min(first, last, key=lambda chances: entr(chances).sum())


def _log_likelihood(readings: Sequence[Reading], starts: NDArray[np.int64]) -> Floats:
    """Of one set of GPUs' readings, by the start of the first step and the last, the noise and the level."""
    positions = np.array([reading.position for reading in readings])
    levels = np.array([reading.level for reading in readings])
    offsets = np.median(levels) - 0.5 + _OFFSETS
    own = (levels[:, None] - offsets)[:, None, None, :]  # by reading, noise, level and offset
    noise = _NOISES[:, None, None]

    def log_density(level: float | Floats) -> Floats:
        usual = np.exp(-(((own - level) / noise) ** 2) / 2) / (noise * np.sqrt(2 * np.pi))
        # A reading far beyond the bad end's is more likely bad than good, though it fits no level.
        return np.asarray(np.log(usual + _WILD * np.where((own > 1) & (level > 0), 4, 1)))

    def rise(before: float | Floats, after: float | Floats) -> Floats:
        """What a step from one level to another adds, by its start."""
        is_after = (positions >= starts[:, None]).astype(float)
        return np.tensordot(is_after, log_density(after) - log_density(before), axes=1)

    no_step = log_density(0).sum(axis=0) - np.log1p((offsets / _USUAL_OFFSET) ** 2)  # Cauchy's prior
    plateaus, same = _PLATEAUS[:, None], np.arange(len(starts))
    fit = (no_step + rise(0, plateaus))[:, None] + rise(plateaus, 1)[None, :]
    fit[same, same] = no_step + rise(0, _HEIGHTS[:, None])
    best = fit.max(axis=-1)
    return np.asarray(best + np.log(np.exp(fit - best[..., None]).sum(axis=-1)))
