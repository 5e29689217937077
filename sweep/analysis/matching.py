"""Finds the rows that are compared: those of two arms, or of two runs, at the same place in the grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from sweep.analysis.rows import grouped, method_of
from sweep.columns import EvalRow, PointRow

Compared = TypeVar("Compared", bound=PointRow | EvalRow, covariant=True)


@dataclass(frozen=True)
class Match(Generic[Compared]):
    """All the repeats of one point or eval, on both sides. A side that has not run is empty."""

    arm: str  # the candidate's
    baseline: Sequence[Compared]
    candidate: Sequence[Compared]

    @property
    def rows(self) -> list[Compared]:
        return [*self.baseline, *self.candidate]

    @property
    def two_sided(self) -> bool:
        return bool(self.baseline and self.candidate)

    @property
    def same_server(self) -> bool:
        """Arms that resolve to one server share their rows."""
        return self.two_sided and self.baseline[0] is self.candidate[0]

    def pairs(self) -> list[tuple[Compared, Compared]]:
        """The two sides of each repeat that has both."""
        candidates = {row["repeat"]: row for row in self.candidate}
        return [(row, candidates[row["repeat"]]) for row in self.baseline if row["repeat"] in candidates]


def of_arm(rows: Sequence[Compared], arm: str) -> list[Compared]:
    return [row for row in rows if arm in row["arms"]]


def place_of(row: PointRow | EvalRow) -> tuple[object, ...]:
    """What two rows must share to be compared. Scores need the same eval and the same protocol."""
    if "eval" in row:
        return row["cell_id"], row["eval"], row["protocol"]
    return row["cell_id"], method_of(row)


def match(arm: str, baseline: Sequence[Compared], candidate: Sequence[Compared]) -> list[Match[Compared]]:
    before, after = grouped(baseline, place_of), grouped(candidate, place_of)
    return [Match(arm, before.get(place, []), after.get(place, [])) for place in before | after]


def between_arms(rows: Sequence[Compared], arms: Sequence[str]) -> list[Match[Compared]]:
    return [found for arm in arms[1:] for found in match(arm, of_arm(rows, arms[0]), of_arm(rows, arm))]
