"""What the trials so far suggest about every candidate. A candidate is known by its place in the list."""

from collections.abc import Sequence

import numpy as np

from sweep.strategy.tuning.failure_model import chance_of_working
from sweep.strategy.tuning.space import Dimension, Floats
from sweep.strategy.tuning.throughput_model import Hypotheses, ThroughputModel

_WORTH_A_BOOT = 0.15  # the chance of working


class Belief:
    def __init__(
        self,
        dimensions: Sequence[Dimension],
        hypotheses: Hypotheses,
        scores: Sequence[tuple[int, float]],
        failed: Sequence[int],
    ) -> None:
        self._dimensions, self._hypotheses, self._scores = dimensions, hypotheses, dict(scores)
        self._chances = chance_of_working(dimensions, list(self._scores), list(failed))
        self._model = ThroughputModel(hypotheses, self._scores or {0: 1})
        self.throughput = self._model.throughput()

    def promise(self, pending: Sequence[int]) -> Floats:
        """The expected improvement on the best so far, allowing for the chance of a failure."""
        model = self._model
        if pending and not self._scores:  # any one score gives a flat model, which spreads the trials out
            model = ThroughputModel(self._hypotheses, {pending[0]: 1})
        # A candidate that fails looks ever better, as no score contradicts it. So its chance counts twice,
        # and the unlikely ones go last.
        gain = model.expected_improvement(pending) * self._chances**2
        return np.where(self._chances < _WORTH_A_BOOT, self._chances - 1, gain)

    def effects(self) -> dict[str, float | None]:
        """For each setting, how much more its best value gives than its worst, averaged over the rest.

        It is None if the setting never changed, or only together with others. The model would be guessing.
        """
        scored = list(self._scores)

        def rank(dimensions: Sequence[Dimension]) -> int:
            columns = np.hstack(
                [np.ones((len(scored), 1)), *(each.regressors[scored] for each in dimensions)]
            )
            return int(np.linalg.matrix_rank(columns))

        effects: dict[str, float | None] = {}
        for each in self._dimensions:
            totals = np.bincount(each.levels, self._chances * self.throughput)
            means = (totals / np.bincount(each.levels, self._chances))[each.levels[scored]]
            stands_out = rank([other for other in self._dimensions if other is not each]) < rank(
                self._dimensions
            )
            effects[each.name] = float(means.max() / means.min() - 1) if stands_out else None
        return effects
