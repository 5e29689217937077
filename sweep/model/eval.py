"""Accuracy evals, as they are planned."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol

from sweep.model.ids import digest
from sweep.model.server import Server


class AnyEval(Protocol):
    """All that a run asks of an eval, whatever its kind. `sweep.evals.Eval` provides it."""

    name: str
    concurrency: int | None
    phases: ClassVar[tuple[str, ...]]

    @property
    def content(self) -> dict[str, Any]: ...
    @property
    def expected_questions(self) -> int: ...
    def columns(self) -> dict[str, Any]: ...
    def overrides(self) -> list[str]: ...
    def rehearsed(self) -> "AnyEval": ...
    def prepare(self) -> Sequence[Any]: ...
    def grade(self, questions: Sequence[Any], client: Any) -> Any: ...


@dataclass(frozen=True)
class PlannedEval:
    """One eval on one server. It gives one row of `evals.parquet`.

    `vouches_for` is the `recipe_id` of the points that the score applies to. That is normally the server's
    own. A server with a fixed acceptance length writes wrong text, so its evals run on one without it.
    Servers that differ only in that length share the eval, and the later ones are in `also_vouches_for`.
    """

    server: Server
    eval: AnyEval
    vouches_for: str
    cell_id: str
    arms: tuple[str, ...]
    also_vouches_for: tuple[str, ...] = ()

    @cached_property
    def id(self) -> str:
        return digest(self.server.id, self.eval.content)

    def columns(self) -> dict[str, Any]:
        return {
            "check_id": self.id,
            "cell_id": self.cell_id,
            "vouches_for": self.vouches_for,
            "also_vouches_for": list(self.also_vouches_for),
            "arm": self.arms[0],
            "arms": list(self.arms),
            **self.server.columns(),
            **self.eval.columns(),
        }
