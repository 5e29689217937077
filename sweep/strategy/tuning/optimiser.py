"""Chooses the next candidate through Optuna's ask and tell."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import optuna
from optuna.trial import TrialState

from sweep.strategy.tuning.sampler import CANDIDATE, Sampler

optuna.logging.set_verbosity(optuna.logging.WARNING)  # or it would announce every study


@dataclass(frozen=True)
class Optimiser:
    """The rows are the only record of a run, so each question is put to a new study that is told them."""

    sampler: Sampler
    scores: Mapping[str, float] = field(default_factory=dict)  # each is positive
    failed: Collection[str] = ()

    @classmethod
    def over(cls, candidates: Mapping[str, Mapping[str, str]], seed: int) -> "Optimiser":
        """Each candidate maps the same settings to its own values."""
        return cls(Sampler(candidates, seed))

    def told(self, scores: Mapping[str, float], failed: Collection[str]) -> "Optimiser":
        return replace(self, scores=scores, failed=failed)

    def ask(self, pending: Sequence[str], ruled_out: Collection[str]) -> str:
        """The most promising candidate that is not ruled out. The pending ones have yet to give a result."""
        study = optuna.create_study(direction="maximize", sampler=self.sampler.without(ruled_out))
        for name in (*self.scores, *self.failed, *pending):
            study.enqueue_trial({CANDIDATE: self.sampler.places[name]})
            trial = study.ask(self.sampler.space)
            if name in self.scores:
                study.tell(trial, self.scores[name])
            elif name in self.failed:
                study.tell(trial, state=TrialState.FAIL)
        return self.sampler.names[int(study.ask(self.sampler.space).params[CANDIDATE])]
