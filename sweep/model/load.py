"""The requests of one point, as they are planned."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil
from typing import Any, Literal

from sweep.core.redact import HIDDEN, hide_values, secrets_in
from sweep.core.secret_names import is_credential
from sweep.model.ids import set_fields
from sweep.model.prompts import PromptFile

MAX_REQUESTS = 10_000_000
TRACE_BLOCK_TOKENS = 512
IMAGE_SIZE = (512, 512)
MAX_IDLE_S, MAX_SESSION_IDLE_S = 10, 300
SESSION_HEADERS = ("X-Correlation-ID", "X-Session-ID", "X-SMG-Routing-Key")
OPEN_LOOP_S = 60  # how long an open loop lasts if nothing else says
NO_SALT = "none"
_USUAL_ROUNDS = 5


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
    body: str = field(default="{}", repr=False)  # a JSON mapping; like `headers`, it can hold secrets
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    images: int = 0  # in each request
    image_size: tuple[int, int] = IMAGE_SIZE
    trace_block_tokens: int = TRACE_BLOCK_TOKENS
    duration_s: float | None = None
    measure: Literal["count", "steady"] = "count"
    tolerance: float = 0.02
    limits: tuple[tuple[str, float], ...] = ()  # a steady point goes on until it is clear if they are met
    pause_scale: float = 1  # this and the next four are for sessions
    start_within: tuple[float, float] | None = None
    max_idle_s: float = MAX_IDLE_S
    max_session_idle_s: float = MAX_SESSION_IDLE_S
    session_headers: tuple[str, ...] = SESSION_HEADERS
    sample_s: float = 1
    profile: tuple[float, float] | None = None  # after how many seconds the profiler starts, and for how many
    prompt_salt: str | None = None  # without one, a measurement that needs new prompts draws its own
    sends_cache_salt: bool = False  # set for one measurement, on a server that is seen to obey that field

    @property
    def plays_sessions(self) -> bool:
        return self.file is not None and self.file.kind == "sessions"

    @property
    def open_ended(self) -> bool:
        """Whether the clock or the measurement ends the point. `num_requests` is then only a cap."""
        return self.measure == "steady" or self.duration_s is not None

    @property
    def planned_requests(self) -> int | None:
        """None if the point is open-ended and nobody gave it a cap."""
        return None if self.open_ended and self.num_requests == MAX_REQUESTS else self.num_requests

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
        # Any header but a credential may change what the server does, so it counts even though it is hidden.
        headers = {name: HIDDEN if is_credential(name, value) else value for name, value in self.headers}
        shown = {"body": hide_values(json.loads(self.body)), "headers": headers}
        shown["file"] = self.file and self.file.digest
        return set_fields(self) | {name: value for name, value in shown.items() if value}

    @property
    def secrets(self) -> set[str]:
        """The secret values in `body` and `headers`."""
        return secrets_in([self.body], {f"headers.{name}": value for name, value in self.headers})


@dataclass(frozen=True)
class Counts:
    """How many requests a point sends: `per_user` times its concurrency, and no fewer than `at_least`."""

    per_user: int = 0
    at_least: int = 0

    def at(self, concurrency: int | None, file: PromptFile | None = None) -> int:
        """A file's requests are sent once each at most, and all of them if no count was asked for."""
        count = max(self.per_user * (concurrency or 0), self.at_least)
        return min(count or len(file.prompts), len(file.prompts)) if file and file.prompts else count
