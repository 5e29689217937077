"""The Pareto frontier of throughput against interactivity, and its height between two of its points."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from sweep.analysis.best import objective
from sweep.analysis.capacity import Level, capacities
from sweep.analysis.limits import Meets
from sweep.analysis.rows import average, played_sessions, rows_to_show
from sweep.columns import PointRow


@dataclass(frozen=True)
class Dot:
    """One point on a chart, placed at the average of its repeats."""

    rows: list[PointRow]
    x: float
    y: float
    counts: bool = True  # it is valid, and its server neither failed at this load nor failed an eval


def frontier_axes(rows: Sequence[PointRow]) -> tuple[str, str]:
    """The metrics of interactivity and of throughput. Sessions are ranked as InferenceX ranks them."""
    is_replay = any(map(played_sessions, rows))
    return "p90_e2e_throughput_per_user" if is_replay else "output_throughput_per_user", objective(rows)


def levels_of(points: Sequence[PointRow]) -> list[Level]:
    """Give it the failed points too, since one repeat that fails keeps the others off the frontier."""
    return [level for capacity in capacities(points, {}) for level in capacity.levels]


def dots_at(levels: Sequence[Level], x: str, y: str) -> list[Dot]:
    dots = []
    for level in levels:
        rows = rows_to_show(level.rows)
        if (up := average(rows, y)) is not None and (across := average(rows, x)) is not None:
            dots.append(Dot(rows, across, up, counts=level.check.answer is Meets.YES))
    return dots


def dots_of(points: Sequence[PointRow], x: str, y: str) -> list[Dot]:
    return dots_at(levels_of(points), x, y)


def frontier(dots: Sequence[Dot]) -> list[Dot]:
    """Of the dots that count, those that no other beats on both axes, from right to left."""
    best: list[Dot] = []
    for dot in sorted(dots, key=lambda dot: (dot.x, dot.y), reverse=True):
        if dot.counts and (not best or dot.y > best[-1].y):
            best.append(dot)
    return best


def height_at(line: Sequence[Dot], x: float) -> tuple[float, list[Dot]]:
    """The frontier's height at an `x` within its range, and the one or two dots that it rests on."""
    if exact := [dot for dot in line if dot.x == x]:
        return exact[0].y, exact
    right, left = next((right, left) for right, left in pairwise(line) if left.x < x < right.x)
    return left.y + (right.y - left.y) * (x - left.x) / (right.x - left.x), [left, right]
