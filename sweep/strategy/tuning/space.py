"""The candidates of a tuning run, as numbers that a model can use."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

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
