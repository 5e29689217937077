"""How much a set of latencies can say about their percentiles, and about a limit on one."""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from math import sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sweep.columns.meaning import share_above

Numbers = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]

_DOUBT_IF_WITHIN = 0.05
_DOUBT_IF_OVER = 0.001  # stricter, because it is asked again after every few requests
_MIN_SAMPLES_FOR_A_MEAN = 20
_STANDARD_ERRORS = 3


class Side(Enum):
    WITHIN = auto()
    OVER = auto()
    UNCLEAR = auto()


def unclear_limits(limits: Iterable[tuple[str, float]], samples: Mapping[str, Numbers]) -> dict[str, int]:
    """The limits that these latencies neither clearly meet nor clearly miss, each with its count of samples.

    There are none if one is clearly missed, because that decides the point whatever the others say.
    """
    unclear = {}
    for metric, limit in limits:
        statistic, _, latency = metric.removesuffix("_ms").replace("token_pace", "tpot").partition("_")
        side = side_of(statistic, samples[latency], limit)
        if side is Side.OVER:
            return {}
        if side is Side.UNCLEAR:
            unclear[metric] = len(samples[latency])
    return unclear


def side_of(statistic: str, latencies: Numbers, limit: float) -> Side:
    """On which side of `limit` the samples show the statistic of all such requests to lie."""
    from scipy.special import bdtr, bdtrc  # slow to import, and most points have no limits

    count = len(latencies)
    if count and (share := share_above(statistic)):
        over = int((latencies > limit).sum())
        if bdtr(over, count, share) <= _DOUBT_IF_WITHIN:
            return Side.WITHIN
        return Side.OVER if bdtrc(over - 1, count, share) <= _DOUBT_IF_OVER else Side.UNCLEAR
    if count < _MIN_SAMPLES_FOR_A_MEAN:
        return Side.UNCLEAR
    if statistic == "std":
        latencies, limit = (latencies - latencies.mean()) ** 2, limit**2
    if abs(latencies.mean() - limit) < _STANDARD_ERRORS * latencies.std(ddof=1) / sqrt(count):
        return Side.UNCLEAR
    return Side.OVER if latencies.mean() > limit else Side.WITHIN
