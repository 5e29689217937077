"""What each setting of a tuning run did, as far as candidates that differ only in that setting show it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import geometric_mean

from sweep.analysis.best import Entry
from sweep.analysis.names import axis_values
from sweep.analysis.rows import distinct, grouped, load_level
from sweep.analysis.statistics import SINGLE_RUN_THRESHOLD
from sweep.analysis.validity import valid_rows

Value = str | None  # the starting recipe may have no value on an axis


@dataclass(frozen=True)
class Contrast:
    """Two values of one setting. `ratios` has better / worse for each pair of candidates."""

    better: Value
    worse: Value
    ratios: list[float]

    @property
    def gain(self) -> float:
        return geometric_mean(self.ratios) - 1

    @property
    def is_clear(self) -> bool:
        """Most candidates have one boot, so a gain must be larger than two boots may differ by chance."""
        return self.gain > SINGLE_RUN_THRESHOLD and min(self.ratios) > 1

    @property
    def is_mixed(self) -> bool:
        return min(max(self.ratios), 1 / min(self.ratios)) > 1 + SINGLE_RUN_THRESHOLD


def effects(candidates: Sequence[Entry]) -> dict[str, list[Contrast]]:
    """For each setting that varied, its contrasts. Those of a value that nothing beat come first."""
    settings = _settings(candidates)
    names = distinct(name for own in settings for name in own)
    ratios: dict[str, dict[tuple[Value, Value], list[float]]] = {
        name: {} for name in names if len({own.get(name) for own in settings}) > 1
    }
    for (a, of_a), (b, of_b) in combinations(zip(candidates, settings, strict=True), 2):
        differing = [name for name in ratios if of_a.get(name) != of_b.get(name)]
        if len(differing) == 1 and a.score and b.score and _are_comparable(a, b):
            [name] = differing
            values, ratio = (of_a.get(name), of_b.get(name)), a.score / b.score
            if values[::-1] in ratios[name]:
                values, ratio = values[::-1], 1 / ratio
            ratios[name].setdefault(values, []).append(ratio)
    return {name: _ordered([_contrast(*item) for item in found.items()]) for name, found in ratios.items()}


def _settings(candidates: Sequence[Entry]) -> list[dict[str, str]]:
    rows = [entry.capacity.tried[0] for entry in candidates]
    families = grouped(rows, lambda row: row["recipe_family_id"] or row["recipe_id"])
    by_concurrency = len(families) < len(rows)  # a flag is computed from it
    return [
        {
            "model": row["model"],
            "engine": str(row["engine"]),
            "row": str(row["grid_row"]),
            "concurrency": str(row["concurrency"]) if by_concurrency else "",
            **axis_values(row),
        }
        for row in rows
    ]


def _are_comparable(a: Entry, b: Entry) -> bool:
    """A score is too low if a heavier load is undecided, or if the trial was given up before a better one."""
    if a.capacity.undecided or b.capacity.undecided:
        return False
    slower, faster = sorted((a, b), key=lambda entry: entry.score or 0)
    return min(map(load_level, valid_rows(slower.capacity.tried))) <= load_level(faster.peak[0])


def _contrast(values: tuple[Value, Value], ratios: list[float]) -> Contrast:
    if geometric_mean(ratios) >= 1:
        return Contrast(*values, ratios)
    return Contrast(values[1], values[0], [1 / ratio for ratio in ratios])


def _ordered(contrasts: list[Contrast]) -> list[Contrast]:
    beaten = {contrast.worse for contrast in contrasts if contrast.is_clear}
    return sorted(contrasts, key=lambda contrast: (contrast.better in beaten, -contrast.gain))
