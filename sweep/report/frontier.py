"""The Pareto frontier of throughput against interactivity, and its height between two of its points."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from sweep.analysis.rows import average, failed_an_eval, grouped, played_sessions, run_of
from sweep.columns import PointRow
from sweep.report.formatting import or_whole_server


@dataclass(frozen=True)
class Dot:
    """One point on a chart, placed at the average of its repeats."""

    rows: list[PointRow]
    x: float
    y: float

    @property
    def trusted(self) -> bool:
        return not failed_an_eval(*self.rows)


def frontier_axes(rows: Sequence[PointRow]) -> tuple[str, str]:
    """The metrics of interactivity and of throughput. Sessions are ranked as InferenceX ranks them."""
    if any(map(played_sessions, rows)):
        return "p90_e2e_throughput_per_user", or_whole_server("total_token_throughput_per_gpu", rows)
    return "output_throughput_per_user", or_whole_server("output_throughput_per_gpu", rows)


def dots_of(rows: Sequence[PointRow], x: str, y: str) -> list[Dot]:
    points = grouped(rows, lambda row: (row["cell_id"], row["arm"], run_of(row))).values()
    found = [(repeats, average(repeats, x), average(repeats, y)) for repeats in points]
    return [Dot(repeats, x, y) for repeats, x, y in found if x is not None and y is not None]


def frontier(dots: Sequence[Dot]) -> list[Dot]:
    """The trusted dots that no other beats on both axes, from right to left."""
    best: list[Dot] = []
    for dot in sorted(dots, key=lambda dot: (dot.x, dot.y), reverse=True):
        if dot.trusted and (not best or dot.y > best[-1].y):
            best.append(dot)
    return best


def height_at(line: Sequence[Dot], x: float) -> tuple[float, list[Dot]]:
    """The frontier's height at an `x` within its range, and the one or two dots that it rests on."""
    if exact := [dot for dot in line if dot.x == x]:
        return exact[0].y, exact
    right, left = next((right, left) for right, left in pairwise(line) if left.x < x < right.x)
    return left.y + (right.y - left.y) * (x - left.x) / (right.x - left.x), [left, right]
