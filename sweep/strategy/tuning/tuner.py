"""The strategy behind `tune.boots`: it tries the most promising candidates, and then confirms the best."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from sweep.columns.tuning import TuningOutcome
from sweep.model import PlannedEval, Point, Work
from sweep.strategy.grid import GridStrategy, Rows, ServerKey
from sweep.strategy.tuning.candidates import Candidates
from sweep.strategy.tuning.next_boots import NextBoots
from sweep.strategy.tuning.standings import Standings
from sweep.strategy.tuning.trial import Trial


@dataclass(frozen=True, kw_only=True)
class Tuner(GridStrategy):
    """It never replays its earlier choices. Whatever has a row was tried, and the next choice follows from
    those rows as a set, so a run resumes from any point and goes on when its budget is raised.
    """

    candidates: Candidates = field(repr=False)
    loads: GridStrategy  # names the points of one server: all of them, or the steps of a search

    def works(self, rows: Rows) -> Sequence[Work]:
        if saved := self._own(self.circumstances.saved):  # nothing is chosen before their rows are known
            return list(map(self.candidates.work, saved))
        turn = self._turn(rows)
        return list(map(self.candidates.work, (*turn.standings.boots, *turn.keys)))

    def points(self, work: Work, rows: Rows) -> Sequence[Point]:
        if self.circumstances.saved:  # or rows would be lost of a trial that only now looks hopeless
            return self.loads.points(work, rows)
        return self._trial(work, rows).points

    def evals(self, work: Work, rows: Rows) -> Sequence[PlannedEval]:
        return work.evals if self.circumstances.saved else self._trial(work, rows).evals

    def outcome(self, rows: Rows) -> TuningOutcome:
        turn = self._turn(rows)
        finished = all(trial.is_over for trial in turn.standings.boots.values()) and not turn.keys
        return turn.standings.outcome(turn.budget, finished)

    def _trial(self, work: Work, rows: Rows) -> Trial:
        begun = self._turn(rows).standings.boots.get(ServerKey(work.server.recipe_id, work.server.repeat))
        return begun or self._unrivalled(work, rows)

    def _unrivalled(self, work: Work, rows: Rows) -> Trial:
        return Trial(work, self.loads.points(work, rows), rows, self.plan.config.limits)

    def _turn(self, rows: Rows) -> NextBoots:
        """A strategy is asked far more often than it hears something new, so the last answer is kept."""
        if (news := tuple(row["row_id"] for row in rows.values())) not in self._last_turn:
            self._last_turn.clear()
            standings = self._standings(dict(rows))
            self._last_turn[news] = NextBoots(standings, self.plan.config, self.circumstances.gpus)
        return self._last_turn[news]

    @cached_property
    def _last_turn(self) -> dict[tuple[str, ...], NextBoots]:
        return {}

    def _standings(self, rows: Rows) -> Standings:
        """The gain is measured on the repeats and the starting recipe, so those are never given up."""
        with_rows = {ServerKey(row["recipe_id"], row["repeat"]) for row in rows.values()}
        begun = self._own(self.circumstances.placed | with_rows)
        boots = {key: self._unrivalled(self.candidates.work(key), rows) for key in begun}
        trials = {key: trial for key, trial in boots.items() if not key.repeat}
        to_beat = max((trial.score or 0 for trial in trials.values() if trial.can_win), default=0)
        trials.pop(ServerKey(self.candidates.start, 0), None)
        rivals = {key: replace(trial, to_beat=to_beat) for key, trial in trials.items()}
        return Standings(self.candidates, boots | rivals)

    def _own(self, keys: frozenset[ServerKey]) -> list[ServerKey]:
        places = self.candidates.places
        own = (key for key in keys if key.recipe_id in places)
        return sorted(own, key=lambda key: (key.repeat, places[key.recipe_id]))
