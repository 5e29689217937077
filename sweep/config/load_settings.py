"""The config keys that describe a load. docs/reference/keys.md explains each one."""

# ruff: noqa: RUF012 - pydantic copies mutable defaults
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from sweep.config.request_settings import Body, HeaderName, Headers, ImageSize
from sweep.core.fields import Amount, ConfigBlock, Count, Fraction, Positive, Several
from sweep.model.load import (
    IMAGE_SIZE,
    MAX_IDLE_S,
    MAX_REQUESTS,
    MAX_SESSION_IDLE_S,
    SESSION_HEADERS,
    TRACE_BLOCK_TOKENS,
)

MAX_CONCURRENCY = 65_536
MAX_TOKENS = 16_000_000
EXACT_COUNTS = {"requests_per_user": "num_requests", "warmups_per_user": "warmup_requests"}


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if not 0 < bounds[0] <= bounds[1] <= 100:
        raise ValueError("should be [lowest, highest] multiples of the length, such as [0.8, 1.0]")
    return bounds


Tokens = Annotated[Positive, Field(le=MAX_TOKENS)]
Concurrency = Annotated[Positive, Field(le=MAX_CONCURRENCY)]
Bounds = Annotated[tuple[float, float], AfterValidator(_ordered)]


class LoadSettings(ConfigBlock):
    prompts: Literal["random", "file", "trace", "sessions"] = "random"
    file: str | None = None
    isl: Tokens = 1024
    osl: Tokens = 1024
    input_bounds: Bounds = (1, 1)
    output_bounds: Bounds = (1, 1)
    requests_per_user: Annotated[Count, Field(le=10_000)] = 0
    warmups_per_user: Annotated[Count, Field(le=10_000)] = 0
    num_requests: Annotated[Positive, Field(le=MAX_REQUESTS)] | None = None
    warmup_requests: Annotated[Count, Field(le=MAX_REQUESTS)] | None = None
    duration_s: Amount | None = None
    measure: Literal["count", "steady"] = "count"
    tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.02
    arrival: Literal["poisson", "even"] = "poisson"
    pace: Literal["trace", "closed"] = "trace"
    speed: Amount = 1.0
    api: Literal["completions", "chat"] = "completions"
    prompt_format: Literal["text", "ids"] = "text"
    chat_template: bool = False
    allow_raw_speculation: bool = False
    ignore_eos: bool = True
    running_usage: bool = True
    shared_prefix_fraction: Annotated[float, Field(ge=0, lt=1)] = 0
    shared_prefixes: Annotated[Positive, Field(le=100_000)] = 1
    seed: Count = 0
    prompt_salt: Annotated[str, BeforeValidator(str), Field(pattern=r"^\w{1,32}$")] | None = None
    goodput: dict[Literal["ttft_ms", "tpot_ms", "e2el_ms"], Amount] = {}
    max_failed_fraction: Fraction = 0.05
    max_prompt_error: Amount = 0.1
    client_processes: Annotated[Positive, Field(le=256)] | None = None
    sample_s: Annotated[float, Field(ge=0, le=3600)] = 1
    body: Body = {}
    headers: Headers = {}
    images: Annotated[Count, Field(le=256)] = 0
    image_size: ImageSize = IMAGE_SIZE
    trace_block_tokens: Annotated[Positive, Field(le=2**20)] = TRACE_BLOCK_TOKENS
    start_within: (
        Annotated[tuple[Fraction, Fraction], AfterValidator(lambda ends: (min(ends), max(ends)))] | None
    ) = None
    max_idle_s: Amount = MAX_IDLE_S
    max_session_idle_s: Amount = MAX_SESSION_IDLE_S
    session_headers: Several[HeaderName] = SESSION_HEADERS

    @property
    def sent_headers(self) -> tuple[tuple[str, str], ...]:
        """The last spelling of a name wins, and null removes a header that an earlier layer set."""
        headers = {name.title(): value for name, value in self.headers.items()}
        return tuple(sorted((name, value) for name, value in headers.items() if value is not None))

    def overridden_by(self, row: "LoadSettings", everywhere: "LoadSettings") -> Self:
        """Each layer replaces the keys that it sets. `body` and `headers` are merged key by key."""
        given = row.given() | everywhere.given()
        for name in given.keys() & {"body", "headers"}:
            given[name] = getattr(self, name) | getattr(row, name) | getattr(everywhere, name)
        # The workload's exact count would otherwise win over a count per user that was asked for.
        replaced = {exact: None for per_user, exact in EXACT_COUNTS.items() if per_user in given}
        return self.model_copy(update=replaced | given)


class WorkloadSettings(LoadSettings):
    """A file in conf/workload."""

    name: str


class Swept(ConfigBlock):
    """The values that a grid row sweeps. Given at the top level, each one replaces it on every row."""

    concurrency: Several[Concurrency] | None = None
    request_rate: Several[Amount] | None = None
    isl: Several[Tokens] | None = None
    osl: Several[Tokens] | None = None
    num_requests: Annotated[Positive, Field(le=MAX_REQUESTS)] | None = None
    warmup_requests: Annotated[Count, Field(le=MAX_REQUESTS)] | None = None
    repeats: Positive | None = None
