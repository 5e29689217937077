"""McNemar's exact test of whether two sets of answers to the same questions differ."""

import math


def mcnemar(lost: int, gained: int) -> float:
    """The two-sided p-value. `lost` questions were right only in the first set, `gained` in the second."""
    tail: int = sum(math.comb(lost + gained, count) for count in range(min(lost, gained) + 1))
    return min(1.0, 2 * tail / (1 << (lost + gained)))
