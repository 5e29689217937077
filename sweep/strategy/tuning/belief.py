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
        self._hypotheses, self._scores = hypotheses, dict(scores)
        self._chances = chance_of_working(dimensions, list(self._scores), list(failed))
        self._model = ThroughputModel(hypotheses, self._scores or {0: 1})

    def promise(self, pending: Sequence[int]) -> Floats:
        """The expected improvement on the best so far, allowing for the chance of a failure."""
        model = self._model
        if pending and not self._scores:  # any one score gives a flat model, which spreads the trials out
            model = ThroughputModel(self._hypotheses, {pending[0]: 1})
        # A candidate that fails looks ever better, as no score contradicts it. So its chance counts twice,
        # and the unlikely ones go last.
        gain = model.expected_improvement(pending) * self._chances**2
        return np.where(self._chances < _WORTH_A_BOOT, self._chances - 1, gain)
