"""The requests of one point, as they are planned."""

from dataclasses import dataclass, field
from functools import cached_property
from math import ceil
from typing import Any, Literal

from sweep.plan.values.ids import set_fields

TRACE_BLOCK_TOKENS = 512
OPEN_LOOP_S = 60  # how long an open loop lasts if nothing else says
_USUAL_ROUNDS = 5


@dataclass(frozen=True)
class Prompt:
    """One request from a user's file.

    A prompt file gives `text`, or `messages` as (role, content) pairs. A trace gives no text, only the
    lengths, the ids of the prompt's blocks and the time of arrival.
    """

    text: str | None = None
    messages: tuple[tuple[str, str], ...] = ()
    output_tokens: int | None = None
    input_tokens: int | None = None
    hash_ids: tuple[int, ...] = ()
    at_ms: float | None = None


@dataclass(frozen=True)
class PromptFile:
    """A user's file, read while planning. It travels inside the plan, so nodes need no shared disk."""

    kind: Literal["prompts", "trace"]
    path: str
    digest: str
    prompts: tuple[Prompt, ...] = field(repr=False, compare=False)
    skipped: int = 0
    former_digest: str | None = None  # what the first release gave, if it left something out of the requests


@dataclass(frozen=True)
class Load:
    """The requests of one point. Each length is a (shortest, longest) pair, in tokens."""

    input_tokens: tuple[int, int] | None  # None if a file gives the lengths
    output_tokens: tuple[int, int] | None
    num_requests: int
    concurrency: int | None = None  # None in an open loop with no cap
    warmup_requests: int = 0
    request_rate: float | None = None
    arrival: Literal["poisson", "even"] = "poisson"
    trace_speed: float | None = None  # None unless requests are sent at a trace's timestamps
    api: Literal["completions", "chat"] = "completions"
    prompt_format: Literal["text", "ids"] = "text"
    chat_template: bool = False
    ignore_eos: bool = True
    running_usage: bool = True
    shared_prefix_tokens: int = 0
    shared_prefixes: int = 1
    file: PromptFile | None = None
    seed: int = 0
    goodput: tuple[tuple[str, float], ...] = ()  # (ttft_ms | tpot_ms | e2el_ms, limit)
    max_failed_fraction: float = 0.05
    max_prompt_error: float = 0.1
    loadgen: str = "builtin"
    client_processes: int | None = None
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    duration_s: float | None = None
    measure: Literal["count", "steady"] = "count"
    tolerance: float = 0.02
    limits: tuple[tuple[str, float], ...] = ()  # a steady point goes on until it is clear if they are met

    @property
    def open_ended(self) -> bool:
        """Whether the clock or the measurement ends the point. `num_requests` is then only a cap."""
        return self.measure == "steady" or self.duration_s is not None

    @property
    def expected_requests(self) -> int:
        """How many timed requests will be sent. It is a guess if the point is open-ended."""
        if not self.open_ended or self.trace_speed:
            return self.num_requests
        arrivals = ceil((self.request_rate or 0) * (self.duration_s or OPEN_LOOP_S))
        return min(arrivals or _USUAL_ROUNDS * (self.concurrency or 1), self.num_requests)

    @cached_property
    def content(self) -> dict[str, Any]:
        """The settings that count towards an id. A file counts by its content, so it can be moved."""
        return set_fields(self) | ({"file": self.file.digest} if self.file else {})


@dataclass(frozen=True)
class Counts:
    """How many requests a point sends: `per_user` times its concurrency, and no fewer than `at_least`."""

    per_user: int = 0
    at_least: int = 0

    def at(self, concurrency: int | None, file: PromptFile | None = None) -> int:
        """A file's requests are sent once each at most, and all of them if no count was asked for."""
        count = max(self.per_user * (concurrency or 0), self.at_least)
        return min(count or len(file.prompts), len(file.prompts)) if file else count
