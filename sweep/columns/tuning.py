"""What a tuning run found. It is stored beside the rows, so that a report needs no plan."""

from typing import NotRequired, TypedDict


class Finalist(TypedDict):
    """A score is the workload's objective, at the best load within the limits."""

    recipe_id: str
    settings: dict[str, str]  # those in which the candidates differ
    row_id: str | None  # of the best point of its trial
    scores: list[float]  # from the boots that had no part in choosing it, and so were not flattered by luck


class TuningOutcome(TypedDict):
    budget: int
    boots: int
    finished: bool
    candidates: int
    tried: int
    failed: int
    ended_early: int
    start: Finalist
    leader: Finalist | None  # the search's choice
    winner: Finalist | None  # the leader, unless the confirming boots favour the starting recipe
    drifted: NotRequired[
        dict[str, bool]
    ]  # by `recipe_id`, for those that were compared with the starting one
