"""Which server is best within the limits, the Pareto frontier, and what each setting of a tuning run did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, pairwise
from statistics import geometric_mean

from sweep.analysis.limits import Capacity, Level, Meets, capacities
from sweep.analysis.names import axis_values, workload_and_gpu_type, workload_name
from sweep.analysis.rows import (
    average,
    distinct,
    grouped,
    load_level,
    metric_values,
    played_sessions,
    rows_to_show,
)
from sweep.analysis.statistics import SINGLE_RUN_THRESHOLD
from sweep.analysis.validity import valid_rows
from sweep.columns import PointRow
from sweep.columns.tuning import TuningOutcome

Value = str | None  # the starting recipe may have no value on an axis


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
