"""What a bisection found. It is stored beside the rows, so that a report needs no plan.

A position counts from the good end, which is 0.
"""

from enum import StrEnum, auto
from typing import TypedDict


class Answer(StrEnum):
    FOUND = auto()
    BRACKETED = auto()  # it is one of a few, and those could not be measured or told apart
    SEVERAL_STEPS = auto()
    UNCONFIRMED = auto()  # the ends differ, but no A/B between them showed a step
    NO_DIFFERENCE = auto()
    NO_VERDICT = auto()  # the ends could not be compared, or their repeats vary too much
    UNFINISHED = auto()


class RevisionInfo(TypedDict):
    id: str  # the full hash, or the image's name
    name: str  # the arm of its rows
    subject: str | None


class SymptomInfo(TypedDict):
    kind: str  # of the gate's finding
    cell_id: str
    metric: str | None
    at_boot: bool


class TestInfo(TypedDict):
    """A paired A/B of two positions."""

    before: int
    after: int
    pairs: list[tuple[str, str]]  # the ids of the rows
    is_worse: bool
    reason: str | None  # the gate's
    change: float | None


class BisectionOutcome(TypedDict):
    answer: str
    noun: str  # "commit" or "image"
    revisions: list[RevisionInfo]
    symptom: SymptomInfo | None
    ends: TestInfo
    steps: list[TestInfo]  # each one ended a search; oldest first
    first_bad: int | None
    candidates: list[int]
    skipped: list[int]  # those that were tried, and could not be measured
    is_explained: bool  # the confirmed steps add up to the whole loss
