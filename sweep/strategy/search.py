"""The search for the highest load within the limits: a concurrency, a request rate or a trace's speed."""

from collections.abc import Mapping, Sequence
from math import inf, log, sqrt
from typing import Any, NamedTuple

from sweep.analysis.limits import looks_within, served_share, strain_of
from sweep.core.errors import Fault, Status
from sweep.model import Point, Search, Work
from sweep.strategy.grid import GridStrategy, Rows

MAX_STEPS = 12
_CLOSE_ENOUGH = 1.02
_SHORTEST_STRIDE = 1.014  # rounded to a level, this is still close enough
_NEARLY = 1.05
_LONGEST_STRIDE = 8  # a flat curve may end in a wall, and a load far beyond that takes long to measure


class Step(NamedTuple):
    """What one measured load says about where the limits lie."""

    passed: bool
    strain: float | None = None  # as `strain_of` gives it
    served: float | None = None  # the share of its requests that an overloaded open loop got served in time


Steps = Mapping[float, Step]  # by level


class LatencySearch(GridStrategy):
    def points(self, work: Work, rows: Rows) -> Sequence[Point]:
        return [step for point in work.points for step in _points_of(point, rows)]


def next_level(search: Search, steps: Steps) -> float | None:
    """The next load to try, or None once a load that passed and one that did not are close."""
    if len(steps) >= MAX_STEPS:
        return None
    good = max((level for level, step in steps.items() if step.passed), default=None)
    missed = [level for level, step in steps.items() if not step.passed]
    bad = min((level for level in missed if level > (good or 0)), default=None)
    low, high = good or search.lowest, bad or search.highest
    unit = 1 if search.varies == "concurrency" else 0
    if high <= max(low * _CLOSE_ENOUGH, low + unit):
        return next((end for end in (low, high) if end not in steps), None)

    middle = sqrt(low * high)  # on a log scale, which keeps the error relative
    aim = _aim(steps, good, bad, middle)
    # However wrong the aim is, the steps that remain must be able to close the gap by halving it.
    widest = _CLOSE_ENOUGH ** (2 ** (MAX_STEPS - len(steps) - 2))
    least = max(high / widest, low * _SHORTEST_STRIDE, low + unit) if good else max(high / widest, low)
    most = min(low * widest, high / _SHORTEST_STRIDE, high - unit) if bad else min(low * widest, high)
    level = min(max(aim, least), most) if least <= most else middle
    if level in (low, high):
        return low if level == low else high
    return round(level) if unit else min(max(float(f"{level:.3g}"), low), high)


def _aim(steps: Steps, good: float | None, bad: float | None, middle: float) -> float:
    """Where the measured curve seems to cross the limits."""
    if bad and (served := steps[bad].served) and bad * served * _NEARLY > (good or 0):
        return bad * served  # an overloaded server shows the rate that it can sustain
    if good and bad:
        *_, before, latest = steps
        aims = (_crossing(steps, latest, before), _crossing(steps, good, bad))
        return next((aim for aim in aims if aim and good <= aim <= bad), middle)
    if good:
        lighter = max((level for level in steps if level < good), default=None)
        return max(middle, min(_crossing(steps, good, lighter) or middle, good * _LONGEST_STRIDE))
    if bad:
        heavier = min((level for level in steps if level > bad), default=None)
        return min(middle, max(_crossing(steps, bad, heavier) or middle, bad / _LONGEST_STRIDE))
    return middle


def _crossing(steps: Steps, level: float, other: float | None) -> float | None:
    """Follows a power law through two steps. With one alone, latency is taken to grow as the load does."""
    if not (strain := steps[level].strain):
        return None
    power = 1.0
    if other:
        if not (other_strain := steps[other].strain):
            return None
        power = log(other_strain / strain) / log(other / level)
    if power < 0.05:  # the curve is flat, so the crossing is far away
        return inf if strain <= 1 else level / _LONGEST_STRIDE
    return float(level * strain ** (-1 / power))


def steps_of(point: Point, rows: Rows) -> dict[float, Step]:
    """The steps that a search has made so far, in their order."""
    steps: dict[float, Step] = {}
    while point.search and (level := next_level(point.search, steps)):
        if (row := rows.get(point.at_level(level).id)) is None:
            break
        steps[level] = step_of(row, dict(point.search.limits))
        if _ends_search(row):
            break
    return steps


def step_of(row: Mapping[str, Any], limits: Mapping[str, float]) -> Step:
    passed = looks_within(row, limits)
    if row["status"] != Status.OK:
        return Step(passed)
    strain = strain_of(row, limits)
    served = served_share(row) if row.get("overloaded") else None
    # A point may also miss by its failed requests or its overload, and its latencies then show no way.
    return Step(passed, strain if passed or strain > 1 else None, served)


def _ends_search(row: Mapping[str, Any]) -> bool:
    """A point that never began, or failed by no fault of the server, does not say which way to go on."""
    status = Status(row["status"])
    return not row.get("started_at") or (status is not Status.OK and status.fault is not Fault.RECIPE)


def _points_of(point: Point, rows: Rows) -> list[Point]:
    """The steps that a search has made, and then its next."""
    assert point.search
    steps = steps_of(point, rows)
    made = [point.at_level(level) for level in sorted(steps)]
    goes_on = not any(_ends_search(rows[step.id]) for step in made)
    level = next_level(point.search, steps) if goes_on else None
    return [*made, point.at_level(level)] if level else made
