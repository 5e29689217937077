"""Where a tuning run stands, going by its trials."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import geometric_mean

from sweep.strategy.grid import ServerKey
from sweep.strategy.tuning.candidates import Candidates
from sweep.strategy.tuning.optimiser import Optimiser
from sweep.strategy.tuning.trial import Trial
from sweep.tuning_outcome import Finalist, TuningOutcome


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
        start, contenders = self.candidates.start, self._contenders
        modelled = [name for name in contenders if name in self.candidates.settings]
        if not modelled:
            return start if contenders else None
        best = self.optimiser.best(modelled)
        start_is_ahead = start not in modelled and contenders.get(start, 0) >= contenders[best]
        return start if start_is_ahead else best

    @property
    def winner(self) -> str | None:
        start, leader = self.candidates.start, self.leader
        if leader is None or start not in self._contenders or not (confirmed := self._fair_scores(leader)):
            return leader
        return leader if geometric_mean(confirmed) > geometric_mean(self._fair_scores(start)) else start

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
            effects=self.optimiser.effects(),
        )

    @cached_property
    def _contenders(self) -> dict[str, float]:
        """The scores of the recipes that passed their evals, and never failed or missed the limits."""
        over = {key: trial for key, trial in self.boots.items() if trial.is_over}
        out = {key.recipe_id for key, each in over.items() if not each.score and (each.failed or each.lesson)}
        trials = {name: each for name, each in self.trials.items() if each.is_over and name not in out}
        return {name: each.score for name, each in trials.items() if each.score and each.can_win}

    def _fair_scores(self, recipe_id: str) -> list[float]:
        """The starting recipe was not chosen for its score, so its trial counts too."""
        first = 0 if recipe_id == self.candidates.start else 1
        own = [each for key, each in self.boots.items() if key.recipe_id == recipe_id and key.repeat >= first]
        return [each.score for each in own if each.is_over and each.score]

    def _finalist(self, recipe_id: str) -> Finalist:
        trial = self.trials.get(recipe_id)
        return Finalist(
            recipe_id=recipe_id,
            settings=self.candidates.settings.get(recipe_id, {}),
            row_id=trial.best_row["row_id"] if trial and trial.best_row else None,
            scores=self._fair_scores(recipe_id),
        )
