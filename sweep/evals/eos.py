"""Asks short questions. The model must end each reply itself, whatever it says."""

from sweep.evals.base import Columns, Question, Reply
from sweep.evals.sampled import SampledEval

_QUESTIONS = (
    "What is the capital of France? Answer in one word.",
    "What is 2 + 3? Answer with the number only.",
    "Which day comes after Monday? Answer in one word.",
    "What is the opposite of hot? Answer in one word.",
)


class Eos(SampledEval):
    default_floor = 1.0
    unused_keys = dict.fromkeys(("protocol", "data"), "it asks no GSM8K questions")

    def load_questions(self) -> list[Question]:
        return [Question(text, expected="stop") for text in _QUESTIONS]

    def read(self, reply: Reply) -> str | None:
        return reply.finish_reason

    def failure(self, columns: Columns) -> str | None:
        if not super().failure(columns):
            return None
        unended = columns["questions"] - columns["correct"]
        failure = f"{unended} of {columns['questions']} short answers did not end with finish_reason 'stop'."
        return f"{failure} {self.budget_advice()}" if columns["truncated"] else failure


EVAL = Eos
