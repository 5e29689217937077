"""Accuracy evals, as they are planned."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from sweep.model.ids import digest, set_fields
from sweep.model.server import Server

EvalKind = Literal["gsm8k", "canary", "eos", "image"]


@dataclass(frozen=True)
class Eval:
    """What an eval asks, and the score that it must reach."""

    name: str
    kind: EvalKind
    concurrency: int
    protocol: Literal["sglang", "inferencex"] | None = None
    questions: int | None = None  # None asks them all
    floor: float | None = None
    data: str | None = None  # a folder with test.jsonl and train.jsonl, in place of the download
    data_digest: str | None = None

    @property
    def content(self) -> dict[str, Any]:
        """The settings that count towards an id. The data counts by its content, so it can be moved."""
        return {key: value for key, value in set_fields(self).items() if key not in ("name", "data")}


@dataclass(frozen=True)
class PlannedEval:
    """One eval on one server. It gives one row of `evals.parquet`.

    `vouches_for` is the `recipe_id` of the points that the score applies to. That is normally the server's
    own. A server with a fixed acceptance length writes wrong text, so its evals run on one without it.
    Servers that differ only in that length share the eval, and the later ones are in `also_vouches_for`.
    """

    server: Server
    eval: Eval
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
            "eval": self.eval.name,
            "kind": self.eval.kind,
            "protocol": self.eval.protocol,
            "concurrency": self.eval.concurrency,
            "floor": self.eval.floor,
        }
