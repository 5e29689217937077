"""Marks replies, and sums the marks up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sweep.evals.examiner import Reply
from sweep.evals.protocols import Protocol, Question


@dataclass(frozen=True)
class Mark:
    """One reply to one question. A truncated reply is still read; a failed request is wrong."""

    number: int
    phase: str
    question: Question
    reply: Reply
    protocol: Protocol

    @property
    def parsed(self) -> str | None:
        read = self.protocol.read
        return read(self.reply.text or "") if read else self.reply.finish_reason

    @property
    def correct(self) -> bool:
        return self.parsed == self.question.expected

    @property
    def flexibly_correct(self) -> bool:
        read = self.protocol.read_flexibly
        return read(self.reply.text or "") == self.question.expected if read else self.correct

    @property
    def mishap(self) -> str | None:
        """The one count that this reply adds to, if any."""
        if self.reply.error is not None:
            return "failed"
        if self.reply.finish_reason == "length":
            return "truncated"
        return "unparsed" if self.parsed is None else None

    def row(self) -> dict[str, Any]:
        return {
            "question": self.number,
            "phase": self.phase,
            "text": self.question.text,
            "expected": self.question.expected,
            "reply": self.reply.text,
            "parsed": self.parsed,
            "finish_reason": self.reply.finish_reason,
            "error": self.reply.error,
            "correct": self.correct,
        }


def share_correct(marks: Sequence[Mark]) -> float:
    return sum(mark.correct for mark in marks) / len(marks)


def wilson_interval(correct: int, questions: int) -> tuple[float, float]:
    from scipy.stats import binomtest

    low, high = binomtest(correct, questions).proportion_ci(0.95, method="wilson")
    return float(low), float(high)


def mcnemar_p(first: Sequence[bool], second: Sequence[bool]) -> float:
    """The exact test of whether two sittings of the same questions differ."""
    from scipy.stats import binomtest

    discordant = [one for one, other in zip(first, second, strict=True) if one != other]
    return float(binomtest(sum(discordant), len(discordant)).pvalue) if discordant else 1.0
