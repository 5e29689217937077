"""Finds the rows that are compared: those of two arms, or of two runs, at the same place in the grid."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweep.report.rows import grouped
from sweep.store.files import Row


@dataclass(frozen=True)
class Match:
    """Every repeat of one point or check, on both sides. A side that has not run is empty."""

    arm: str  # the candidate's
    baseline: list[Row]
    candidate: list[Row]

    @property
    def rows(self) -> list[Row]:
        return [*self.baseline, *self.candidate]

    @property
    def two_sided(self) -> bool:
        return bool(self.baseline and self.candidate)

    @property
    def same_server(self) -> bool:
        """Arms that resolve to one server share their rows."""
        return self.two_sided and self.baseline[0] is self.candidate[0]

    def pairs(self) -> list[tuple[Row, Row]]:
        """The two sides of each repeat that has both."""
        candidates = {row["repeat"]: row for row in self.candidate}
        return [(row, candidates[row["repeat"]]) for row in self.baseline if row["repeat"] in candidates]


def of_arm(rows: Sequence[Row], arm: str) -> list[Row]:
    return [row for row in rows if arm in row["arms"]]


def place_of(row: Row) -> tuple[str, str | None, str | None]:
    """Scores are comparable only under one eval and one protocol."""
    return row["cell_id"], row.get("eval"), row.get("protocol")


def match(arm: str, baseline: Sequence[Row], candidate: Sequence[Row]) -> list[Match]:
    before, after = grouped(baseline, place_of), grouped(candidate, place_of)
    return [Match(arm, before.get(place, []), after.get(place, [])) for place in before | after]


def between_arms(rows: Sequence[Row], arms: Sequence[str]) -> list[Match]:
    return [found for arm in arms[1:] for found in match(arm, of_arm(rows, arms[0]), of_arm(rows, arm))]
