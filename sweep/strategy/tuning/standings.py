"""Where a tuning run stands, going by its trials."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from sweep.analysis.best import candidate_entry
from sweep.columns.tuning import Finalist, TuningOutcome
from sweep.strategy.grid import ServerKey
from sweep.strategy.tuning.candidates import Candidates
from sweep.strategy.tuning.optimiser import Optimiser
from sweep.strategy.tuning.trial import Trial


@dataclass(frozen=True)
class Standings:
    """`boots` holds every server that was begun: each candidate's trial, and the repeats that confirm one."""

    candidates: Candidates
    boots: Mapping[ServerKey, Trial]

    @cached_property
    def trials(self) -> dict[str, Trial]:
        return {key.recipe_id: trial for key, trial in self.boots.items() if not key.repeat}

    @property
    def spent(self) -> int:
        return sum(trial.took_a_boot for trial in self.boots.values())

    @cached_property
    def optimiser(self) -> Optimiser:
        """It never hears of the repeats, so that they are an independent test of its choice."""
        known = self.candidates.settings
        over = {name: trial for name, trial in self.trials.items() if trial.is_over and name in known}
        scores = {name: trial.lesson for name, trial in over.items() if trial.lesson and not trial.failed}
        return self.candidates.optimiser.told(scores, [name for name, trial in over.items() if trial.failed])

    @cached_property
    def leader(self) -> str | None:
        """The contender whose trial scored highest. The starting recipe comes first, and so wins a tie."""
        return max(self._contenders, key=self._contenders.__getitem__, default=None)

    @property
    def winner(self) -> str | None:
        start, leader = self.candidates.start, self.leader
        if leader is None or start not in self._contenders or not self._fair_scores(leader):
            return leader
        return leader if self._ranked_score(leader) > self._ranked_score(start) else start

    def outcome(self, budget: int, finished: bool) -> TuningOutcome:
        return TuningOutcome(
            budget=budget,
            boots=self.spent,
            finished=finished,
            candidates=len(self.candidates.places),
            tried=sum(trial.is_over for trial in self.trials.values()),
            failed=sum(trial.failed for trial in self.trials.values()),
            ended_early=sum(trial.ended_early for trial in self.trials.values()),
            start=self._finalist(self.candidates.start),
            leader=self._finalist(self.leader) if self.leader else None,
            winner=self._finalist(self.winner) if self.winner else None,
        )

    @cached_property
    def _contenders(self) -> dict[str, float]:
        """The scores of the recipes that passed their evals, and never failed or missed the limits."""
        over = {key: trial for key, trial in self.boots.items() if trial.is_over}
        out = {key.recipe_id for key, each in over.items() if not each.score and (each.failed or each.misses)}
        trials = {name: each for name, each in self.trials.items() if each.is_over and name not in out}
        return {name: each.score for name, each in trials.items() if each.score and each.can_win}

    def _ranked_score(self, recipe_id: str) -> float:
        """The score that the report's ranking gives it."""
        own = [each for key, each in self.boots.items() if key.recipe_id == recipe_id and each.is_over]
        rows = [row for each in own for row in each.measured]
        return candidate_entry(rows, own[0].limits, is_start=recipe_id == self.candidates.start).score or 0

    def _fair_scores(self, recipe_id: str) -> list[float]:
        """The starting recipe was not chosen for its score, so its trial counts too."""
        first = 0 if recipe_id == self.candidates.start else 1
        own = [each for key, each in self.boots.items() if key.recipe_id == recipe_id and key.repeat >= first]
        return [each.score for each in own if each.is_over and each.score and not each.is_open]

    def _finalist(self, recipe_id: str) -> Finalist:
        trial = self.trials.get(recipe_id)
        return Finalist(
            recipe_id=recipe_id,
            settings=self.candidates.settings.get(recipe_id, {}),
            row_id=trial.entry.peak[0]["row_id"] if trial and trial.entry.peak else None,
            scores=self._fair_scores(recipe_id),
        )
