"""The strategy behind `repeats=auto`: it boots pairs of servers until their verdicts are clear."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sweep.analysis.statistics import MIN_REPEATS
from sweep.analysis.verdicts import Criteria, Side, compare_arms
from sweep.core.errors import Fault, Status
from sweep.model import Point, Work
from sweep.plan.pairs import Pair, most_comparisons, pairs_of
from sweep.strategy.grid import GridStrategy, Rows, ServerKey


class AutoRepeats(GridStrategy):
    """The plan holds every repeat up to the maximum, and this names those that are needed.

    Each pair stops by itself. A server that is compared with no other is booted once.
    """

    def works(self, rows: Rows) -> Sequence[Work]:
        repeats = self._repeats(rows)
        return [work for key, work in self._works.items() if key.repeat < repeats.get(key.recipe_id, 1)]

    def points(self, work: Work, rows: Rows) -> Sequence[Point]:
        """A job that is under way may hold repeats that are no longer wanted."""
        return work.points if work.server.repeat < self._repeats(rows).get(work.server.recipe_id, 1) else ()

    def _repeats(self, rows: Rows) -> dict[str, int]:
        """A strategy is asked far more often than it hears something new, so the last answer is kept."""
        if (news := tuple(row["row_id"] for row in rows.values())) not in self._last_answer:
            self._last_answer.clear()
            self._last_answer[news] = _in_step([self._need(pair, rows) for pair in self._pairs])
        return self._last_answer[news]

    def _need(self, pair: Pair, rows: Rows) -> "_Need":
        begun = self._repeats_begun(pair, rows)
        if begun == 1 and any(_all_failed(self._points(pair, recipe, 0), rows) for recipe in pair.recipes):
            repeats = 1  # one side has nothing to compare, and more boots would not change that
        else:
            repeats = max(begun, MIN_REPEATS)
        points = [
            point
            for n in range(repeats)
            for recipe in pair.recipes
            for point in self._points(pair, recipe, n)
        ]
        if any(point.id not in rows for point in points):
            return _Need(pair, repeats, is_measured=False)
        may_go_on = MIN_REPEATS <= repeats < self.plan.config.verdict.max_repeats
        wants_more = may_go_on and self._is_open([rows[point.id] for point in points])
        return _Need(pair, repeats, is_measured=True, wants_more=wants_more)

    def _repeats_begun(self, pair: Pair, rows: Rows) -> int:
        """Those that earlier runs saved count too, because the report uses them all."""

        def has_begun(recipe: str, repeat: int) -> bool:
            is_saved = ServerKey(recipe, repeat) in self.circumstances.saved
            return is_saved or any(point.id in rows for point in self._points(pair, recipe, repeat))

        repeats = range(self.plan.config.verdict.max_repeats)
        return max((n + 1 for n in repeats if all(has_begun(each, n) for each in pair.recipes)), default=0)

    def _points(self, pair: Pair, recipe: str, repeat: int) -> list[Point]:
        work = self._works.get(ServerKey(recipe, repeat))
        return [point for point in work.points if point.cell_id in pair.cells] if work else []

    def _is_open(self, points: Sequence[Any]) -> bool:
        """It corrects for the whole plan's comparisons, so that what is clear here is clear in the report."""
        config = self.plan.config
        criteria = Criteria(config.verdict.metrics, config.verdict.margin, stopping=config.stopping_rule)
        side = Side("", self.plan.arms, points, evals=(), answers=lambda _: (), failures=(), limits={})
        verdicts = compare_arms(side, criteria).verdicts
        standard = replace(verdicts.standard, comparisons=self._comparisons)
        return any(change.is_open(standard) for change in verdicts.speed)

    @cached_property
    def _works(self) -> dict[ServerKey, Work]:
        return {ServerKey(work.server.recipe_id, work.server.repeat): work for work in self.plan.works}

    @cached_property
    def _pairs(self) -> list[Pair]:
        return pairs_of(self.plan.works, self.plan.arms)

    @cached_property
    def _comparisons(self) -> int:
        return most_comparisons(self.plan.works, self.plan.arms, self.plan.config.verdict.metrics)

    @cached_property
    def _last_answer(self) -> dict[tuple[str, ...], dict[str, int]]:
        return {}


@dataclass(frozen=True)
class _Need:
    pair: Pair
    repeats: int  # those that it has begun, or is sure to need
    is_measured: bool
    wants_more: bool = False


def _in_step(needs: Sequence[_Need]) -> dict[str, int]:
    """How many repeats each recipe gets.

    A pair waits for those that share a server with it. Their next repeats then take turns on the same GPUs.
    """
    repeats: dict[str, int] = {}
    for need in needs:
        behind = (other for other in needs if not other.is_measured and other.repeats <= need.repeats)
        goes_on = need.wants_more and not any(
            {*other.pair.recipes} & {*need.pair.recipes} for other in behind
        )
        for recipe in need.pair.recipes:
            repeats[recipe] = max(repeats.get(recipe, 0), need.repeats + 1 if goes_on else need.repeats)
    return repeats


def _all_failed(points: Sequence[Point], rows: Rows) -> bool:
    """Whether each of these points failed by the fault of its server."""
    return all(
        point.id in rows and Status(rows[point.id]["status"]).fault is Fault.RECIPE for point in points
    )
