"""Which server is best within the limits, and the Pareto frontier of throughput against interactivity."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from sweep.analysis.capacity import Capacity, Level, capacities
from sweep.analysis.limits import Meets
from sweep.analysis.names import workload_and_gpu_type, workload_name
from sweep.analysis.rows import average, grouped, metric_values, played_sessions, rows_to_show
from sweep.columns import PointRow
from sweep.columns.tuning import TuningOutcome


def objective(rows: Sequence[PointRow]) -> str:
    """The metric that ranks the servers of one workload.

    Sessions are mostly input, so all their tokens count, as they do for InferenceX. A CPU or an endpoint has
    no throughput for each GPU, so the whole server's takes its place.
    """
    metric = "total_token_throughput" if any(map(played_sessions, rows)) else "output_throughput"
    return f"{metric}_per_gpu" if metric_values(rows, f"{metric}_per_gpu") else metric


@dataclass(frozen=True)
class Entry:
    """One server in a ranking."""

    capacity: Capacity
    metric: str

    @cached_property
    def peak(self) -> list[PointRow]:
        """The repeats of its best load. There are none if it carries no load."""
        return self.capacity.peak(self.metric)

    @property
    def score(self) -> float | None:
        return average(self.peak, self.metric)

    @property
    def rows(self) -> list[PointRow]:
        """The rows that stand for the server."""
        return self.peak or self.capacity.tried


@dataclass(frozen=True)
class Ranking:
    """The servers of one workload, best first."""

    workload: str
    metric: str
    entries: list[Entry]
    winner: Entry | None

    @property
    def points(self) -> list[PointRow]:
        return [row for entry in self.entries for row in entry.capacity.tried]


def rankings(
    points: Sequence[PointRow], limits: Mapping[str, float], tuning: TuningOutcome | None = None
) -> list[Ranking]:
    """A tuning run's own ranking is the first. Its folder may also hold the workloads of an earlier grid."""
    if tuning and points:
        ids = {finalist["row_id"] for finalist in (tuning["winner"], tuning["start"]) if finalist}
        tuned = workload_and_gpu_type(next((row for row in points if row["row_id"] in ids), points[-1]))
        parts = grouped(points, lambda row: workload_and_gpu_type(row) == tuned)
        return [_tuning_ranking(parts[True], limits, tuning), *rankings(parts.get(False, []), limits)]
    found = []
    for workload, rows in grouped(points, workload_name).items():
        metric = objective(rows)
        entries = _by_score([Entry(capacity, metric) for capacity in capacities(rows, limits)])
        found.append(Ranking(workload, metric, entries, entries[0] if entries[0].peak else None))
    return found


def entry_of(rows: Sequence[PointRow], limits: Mapping[str, float]) -> Entry:
    """For the rows of one server."""
    return Entry(Capacity(list(rows), limits), objective(rows))


def candidate_entry(rows: Sequence[PointRow], limits: Mapping[str, float], *, is_start: bool) -> Entry:
    """Luck flatters the trial of a chosen candidate, so the boots that confirm it count instead."""
    confirmed = entry_of([row for row in rows if row["repeat"]], limits)
    if is_start or not confirmed.peak or confirmed.capacity.undecided:
        return entry_of(rows, limits)
    return confirmed


def _tuning_ranking(
    points: Sequence[PointRow], limits: Mapping[str, float], tuning: TuningOutcome
) -> Ranking:
    """The winner leads, even if the one trial of a candidate that was not confirmed has a higher score."""
    start, by_recipe = tuning["start"]["recipe_id"], grouped(points, lambda row: row["recipe_id"])
    entries = {
        recipe_id: candidate_entry(rows, limits, is_start=recipe_id == start)
        for recipe_id, rows in by_recipe.items()
    }
    winner = None
    if tuning["winner"] and (chosen := tuning["winner"]["recipe_id"]) in entries:
        # A confirming boot that was cut off may have missed at a heavy load, and not reached the others.
        trial = entry_of([row for row in by_recipe[chosen] if not row["repeat"]], limits)
        if winner := next((entry for entry in (entries[chosen], trial) if entry.peak), None):
            del entries[chosen]
    ranked = [*filter(None, [winner]), *_by_score(list(entries.values()))]
    return Ranking(workload_and_gpu_type(points[0]), objective(points), ranked, winner)


def _by_score(entries: list[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: entry.score or 0, reverse=True)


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
