"""Learns from the candidates that failed, for example by running out of memory, which others would too.

A failure is put down to a cause of one to three conditions, such as "max-num-seqs is at least 512 and tp is
at most 2". A cause is possible only if it holds for no candidate that worked. Simple causes, and those that
explain several failures, count for more.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations, product

import numpy as np
from numpy.typing import NDArray

from sweep.strategy.tuning.space import Dimension, Floats

_ODDS_BY_CONDITIONS = {1: 0.3, 2: 1.0, 3: 0.3}
_ODDS_FOR_EACH_FAILURE = 4.0
_ODDS_OF_A_ONE_OFF = 0.05

Mask = NDArray[np.bool_]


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
