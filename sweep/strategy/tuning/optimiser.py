"""Chooses the next candidate by what it is likely to score, and by its chance of failing.

A failure, such as running out of memory, is put down to a cause of one to three conditions, as in
"max-num-seqs is at least 512 and tp is at most 2". A cause is possible only if it holds for no candidate that
worked. Simple causes, and those that explain several failures, count for more.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, product

import numpy as np
from numpy.typing import NDArray

from sweep.strategy.tuning.models import Batch, LoadModel, Reading, ThroughputModel, ThroughputPrior
from sweep.strategy.tuning.process import Dimension, Floats, dimensions_of

Mask = NDArray[np.bool_]

_ODDS_BY_CONDITIONS = {1: 0.3, 2: 1.0, 3: 0.3}
_ODDS_FOR_EACH_FAILURE = 4.0
_ODDS_OF_A_ONE_OFF = 0.05
_WORTH_A_BOOT = 0.15  # the chance of working
_CHANCE_IF_DOUBTED = 0.1
_RISK_OF_ROOM = 0.2  # of running out of memory, at the highest value of a setting that makes room
_CRAMPED = 0.5  # of the batch that the same recipe runs with more room
_LIKELY_TO_WORK = 0.5


@dataclass(frozen=True)
class Foresight:
    """What is known of the candidates before any boots."""

    batches: Mapping[str, float]  # under each one's heaviest load
    sizing: Collection[str] = ()  # the settings that do little but make room for the batch
    may_be_unused: bool = False  # the best load may be too light to fill that room
    doubted: Collection[str] = ()  # those that will probably not boot
    loads: Mapping[tuple[str, int], Batch] | None = (
        None  # by candidate and users, if limits choose among them
    )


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

    def __init__(self, candidates: Mapping[str, Mapping[str, str]], seed: int, known: Foresight) -> None:
        self._names = list(candidates)
        self._indices = {name: index for index, name in enumerate(self._names)}
        self._dimensions = dimensions_of(list(candidates.values()))
        self._batches = batches = np.array([known.batches[name] for name in candidates], float)
        # Candidates of one recipe differ only in their room. If room may go unused, each is its own.
        apart = [
            each.levels for each in self._dimensions if known.may_be_unused or each.name not in known.sizing
        ]
        self._recipes = np.unique([np.zeros(len(batches)), *apart], axis=1, return_inverse=True)[1].ravel()
        self._prior = ThroughputPrior(
            self._dimensions, batches, known.sizing, seed, may_be_unused=known.may_be_unused
        )
        self._loads = {load: index for index, load in enumerate(known.loads or ())}
        self._load_model = None
        if known.loads:
            owners = np.array([self._indices[name] for name, _ in known.loads])
            self._load_model = LoadModel(
                self._dimensions, owners, [*known.loads.values()], known.sizing, seed
            )
        self._doubted = np.array([name in known.doubted for name in candidates])
        self._sizing = [each for each in self._dimensions if each.name in known.sizing]
        self._tie_breaks = np.random.default_rng(seed).uniform(1, 1.001, len(candidates))
        self._cached_model, self._cached_chances = lru_cache(2)(self._model), lru_cache(2)(self._chances)

    def choose(
        self,
        scores: Mapping[str, float],
        failed: Collection[str],
        readings: Mapping[tuple[str, int], Reading],
        pending: Collection[str],
        ruled_out: Collection[str],
    ) -> str:
        """The candidate with the highest expected improvement, allowing for its chance of failing.

        Scores are positive. The pending candidates have yet to give a result.
        """
        running = self._sorted_indices(pending)
        if self._load_model and readings:
            by_load = {self._loads[load]: reading for load, reading in readings.items()}
            gain = self._load_model.expected_improvement(by_load, running)
        else:
            indexed = tuple(sorted((self._indices[name], score) for name, score in scores.items()))
            # Any one score gives a model that has only its trend, and that spreads the first trials out.
            model = self._cached_model(indexed or ((running[0] if running else 0, 1),))
            gain = model.expected_improvement(running)
        chances = self._cached_chances(*(tuple(self._sorted_indices(each)) for each in (scores, failed)))
        # A candidate that fails looks ever better, as no score contradicts it. So its chance counts twice,
        # and the unlikely ones go last. The cramped ones go just before them.
        promise = np.where(self._cramped(chances, failed), -1e-3 / (1 + gain), gain * chances**2)
        promise = np.where(chances < _WORTH_A_BOOT, chances - 1, promise) * self._tie_breaks
        promise[self._sorted_indices(ruled_out)] = -np.inf
        return self._names[promise.argmax()]

    def _cramped(self, chances: Floats, failed: Collection[str]) -> Mask:
        """Those that would keep users waiting whom the same recipe, with more room, is likely to serve."""
        likely = chances > _LIKELY_TO_WORK
        likely[self._sorted_indices(failed)] = False
        largest = np.zeros(len(chances))
        np.maximum.at(largest, self._recipes[likely], self._batches[likely])
        return np.asarray(self._batches <= _CRAMPED * largest[self._recipes])

    def _model(self, scores: tuple[tuple[int, float], ...]) -> ThroughputModel:
        return ThroughputModel(self._prior, dict(scores))

    def _chances(self, worked: tuple[int, ...], failed: tuple[int, ...]) -> Floats:
        """A failure that was foreseen needs no other cause."""
        surprises = [index for index in failed if not self._doubted[index]]
        chances = chance_of_working(self._dimensions, list(worked), surprises)
        return np.where(self._doubted, _CHANCE_IF_DOUBTED, self._chance_of_room(list(worked))) * chances

    def _chance_of_room(self, worked: list[int]) -> Floats:
        """Asking for more room than a candidate that worked is a risk, which only a larger batch repays."""
        if not self._sizing:
            return np.ones(len(self._names))
        asked = np.array([each.levels / max(len(each.values) - 1, 1) for each in self._sizing]).T
        safe = np.vstack([asked[worked], np.zeros(len(self._sizing))])
        return np.asarray((1 - _RISK_OF_ROOM * np.maximum(asked[:, None] - safe, 0)).prod(axis=2).max(axis=1))

    def _sorted_indices(self, names: Collection[str]) -> list[int]:
        """The order in which the results came makes no difference."""
        return sorted(self._indices[name] for name in names)
