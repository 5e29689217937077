"""Asks GSM8K's questions one at a time and then all at once. Batching must not change the score."""

from collections.abc import Mapping, Sequence
from typing import Any

from sweep.analysis.statistics import mcnemar
from sweep.columns.evals import GradedReply
from sweep.evals.base import Columns, answered
from sweep.evals.gsm8k import Gsm8k

SIGNIFICANCE = 0.05


class Canary(Gsm8k):
    phases = ("serial", "batch")
    has_own_test = True

    def scores(self, answers: Sequence[GradedReply]) -> Columns:
        alone = {answer["question"]: answer["correct"] for answer in answered(answers, "serial")}
        pairs = [(alone.get(answer["question"]), answer["correct"]) for answer in answered(answers, "batch")]
        p_value = mcnemar(pairs.count((True, False)), pairs.count((False, True)))
        return super().scores(answers) | {"p_value": p_value}

    def failure(self, columns: Columns) -> str | None:
        if columns["p_value"] >= SIGNIFICANCE:
            return super().failure(columns)
        return (
            f"The score is {columns['serial_score']:.3f} one at a time but {columns['score']:.3f} in a batch "
            f"(exact McNemar p = {columns['p_value']:.2g})."
        )

    def model_floor(self, floors: Mapping[Any, float]) -> None:
        """A model's floors are for the whole of GSM8K."""

    def bundled_file(self) -> tuple[str, dict[str, Any]]:
        return "canary", {"protocol": "sglang", "questions": 40}


EVAL = Canary
