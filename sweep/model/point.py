"""Points and evals as they are planned, and the work that one boot does."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol

from sweep.core.redact import hide_values
from sweep.model.ids import digest
from sweep.model.load import Counts, Load, Varied
from sweep.model.server import Server


class AnyEval(Protocol):
    """All that a run asks of an eval, whatever its kind. `sweep.evals.Eval` provides it."""

    name: str
    concurrency: int | None
    phases: ClassVar[tuple[str, ...]]

    @property
    def content(self) -> dict[str, Any]: ...
    @property
    def kind(self) -> str: ...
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


@dataclass(frozen=True)
class Search:
    """Asks for the highest load from `lowest` to `highest` whose metrics stay within `limits`."""

    limits: tuple[tuple[str, float], ...]
    lowest: float
    highest: float
    varies: Varied = "concurrency"


@dataclass(frozen=True)
class Point:
    """One load on one server. It gives one row of `points.parquet`.

    If `search` is set, it stands for all the points that the search will measure.

    A series is one curve of the grid: the points that differ only in concurrency, rate, repeat or arm. They
    share a `series_id`. Those of one arm also share a `recipe_family_id`, even if a flag is computed from the
    concurrency and so gives them different servers.
    """

    server: Server
    load: Load
    workload: str
    isl: int | None
    osl: int | None
    grid_row: str
    series_id: str
    arms: tuple[str, ...]  # more than one if several arms give the same server
    evals: tuple[AnyEval, ...] = ()
    search: Search | None = None
    requests: Counts = field(default_factory=Counts)
    warmups: Counts = field(default_factory=Counts)
    load_overrides: tuple[str, ...] = ()  # the overrides that give `+exp=endpoint` this workload
    recipe_family_id: str | None = None
    rivals: tuple["Point", ...] = ()  # earlier searches whose steps could have the same ids as this one's
    same_prompts: bool = False  # in every repeat; no part of any id

    @cached_property
    def id(self) -> str:
        return digest(self.server.id, self.load.content, self.isl, self.osl)

    @property
    def sample(self) -> int:
        """Which sample of its workload it is sent. Each repeat usually has its own."""
        return 0 if self.same_prompts else self.server.repeat

    @property
    def _shown_load(self) -> dict[str, Any]:
        headers = hide_values(dict(self.load.settings.sent_headers), "headers")
        return self.load.content | {"headers": headers} if headers else self.load.content

    @cached_property
    def cell_id(self) -> str:
        """Equal for the points that are compared between arms, repeats and runs."""
        speed = [self.load.trace_speed] if self.search and self.search.varies == "load.speed" else []
        return digest(self.series_id, self.load.concurrency, self.load.request_rate, *speed)

    @property
    def axes(self) -> tuple[tuple[str, str], ...]:
        return self.server.axes

    def at_level(self, level: float) -> "Point":
        """The point that a search measures at this concurrency, rate or speed."""
        assert self.search
        step = replace(self, evals=(), rivals=())
        if self.search.varies == "load.speed":
            step = step._with(self.load.at_speed(level), f"load.speed={level}")
        elif self.search.varies == "request_rate":
            requests = self.requests.at(None, level)
            step = replace(step, load=replace(self.load, request_rate=level, num_requests=requests))
        else:
            users = int(level)
            requests, warmups = self.requests.at(users), self.warmups.at(users)
            load = replace(self.load, concurrency=users, num_requests=requests, warmup_requests=warmups)
            step = replace(step, load=load)
        taken = {rival.at_level(level).id for rival in self.rivals if rival.reaches(level)}
        while taken and step.id in taken:
            step = step.with_next_seed()
        return step

    def reaches(self, level: float) -> bool:
        return self.search is not None and self.search.lowest <= level <= self.search.highest

    def with_next_seed(self) -> "Point":
        """The same load with other random prompts, and so with an id of its own."""
        seed = self.load.settings.seed + 1
        return self._with(self.load.with_settings(seed=seed), f"load.seed={seed}")

    def _with(self, load: Load, override: str) -> "Point":
        key = override.partition("=")[0]
        others = (word for word in self.load_overrides if not word.startswith(f"{key}="))
        return replace(self, load=load, load_overrides=(*others, override))

    def columns(self) -> dict[str, Any]:
        return {
            "point_id": self.id,
            "cell_id": self.cell_id,
            "series_id": self.series_id,
            "recipe_family_id": self.recipe_family_id,
            "grid_row": self.grid_row,
            "arm": self.arms[0],
            "arms": list(self.arms),
            **self.server.columns(),
            "workload": self.workload,
            "isl": self.isl,
            "osl": self.osl,
            "concurrency": self.load.concurrency,
            "request_rate": self.load.request_rate,
            "num_requests": self.load.planned_requests,
            "warmup_requests": self.load.warmup_requests,
            "measure": self.load.settings.measure,
            "chat_template": self.load.settings.templated,
            "loadgen": self.load.loadgen,
            "load": json.dumps(self._shown_load),
            "search": self.search is not None,
            "profiled": self.load.profile is not None,
            "evals": [evaluation.name for evaluation in self.evals],
        }


@dataclass(frozen=True)
class Work:
    """A server, with the points and evals to run on it."""

    server: Server
    points: tuple[Point, ...]
    evals: tuple[PlannedEval, ...] = ()

    @property
    def first(self) -> Point | PlannedEval:
        """Its first point or eval, which stands for the server in labels."""
        return (self.points or self.evals)[0]


@dataclass(frozen=True)
class Timeouts:
    """In seconds. None of them limits how long a healthy point may take."""

    boot_s: float = 3600
    router_s: float = 300
    stall_s: float = 300
    flush_s: float = 30
    drain_s: float = 120
    stop_s: float = 10
