"""The settings that every workload has, and the requests of one point as they are planned."""

# ruff: noqa: RUF012 - pydantic copies mutable defaults
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from sweep.core.fields import Amount, ConfigBlock, Count, Fraction, Positive
from sweep.core.redact import HIDDEN, hide_values, is_credential, secrets_in
from sweep.model.ids import digest, set_fields

MAX_REQUESTS = 10_000_000
MAX_TOKENS = 16_000_000
OPEN_LOOP_S = 60  # how long an open loop lasts if nothing else says
NO_SALT = "none"

_USUAL_ROUNDS = 4  # of a steady point: its ramp, a window of two, and its drain
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_OUR_HEADERS = ("content-length", "transfer-encoding", "accept-encoding")
# An id holds the lengths that these give and the file's content. The last one only lifts a refusal.
_IN_NO_ID = {"isl", "osl", "input_bounds", "output_bounds", "file", "allow_raw_speculation"}
# The column `load` is compared as text, so its keys keep their places wherever they are declared.
_COLUMN_ORDER = """
    input_tokens output_tokens num_requests concurrency warmup_requests request_rate arrival trace_speed api
    prompt_format chat_template ignore_eos running_usage shared_prefix_tokens shared_prefixes file seed
    goodput max_failed_fraction max_prompt_error loadgen client_processes body headers images image_size
    trace_block_tokens duration_s measure tolerance limits pause_scale start_within max_idle_s
    max_session_idle_s session_headers sample_s profile prompt_salt
"""
_PLACES = {name: place for place, name in enumerate(_COLUMN_ORDER.split())}


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if not 0 < bounds[0] <= bounds[1] <= 100:
        raise ValueError("should be [lowest, highest] multiples of the length, such as [0.8, 1.0]")
    return bounds


def _body(body: dict[str, Any]) -> dict[str, Any]:
    if body.keys() & {"prompt", "messages"} or body.get("stream", True) is not True:
        raise ValueError("cannot set prompt, messages or stream, because the measurement depends on them")
    for key in ("n", "max_tokens", "max_completion_tokens"):
        count = body.get(key)
        if count is not None and not (type(count) is int and count > 0):
            raise ValueError(f"{key} should be a whole number above 0")
    return body


def _header_name(name: str) -> str:
    if not _HEADER_NAME.fullmatch(name) or name.lower() in _OUR_HEADERS:
        raise ValueError(f"cannot have a header named '{name.partition(':')[0]}'")
    return name


def _headers(headers: Any) -> Any:
    if not isinstance(headers, dict):
        return headers
    checked = {}
    for name, given in headers.items():
        text = (json.dumps(given) if isinstance(given, bool | dict | list) else str(given)).strip()
        _header_name(str(name))
        if not (text.isascii() and text.isprintable()):
            raise ValueError(f"{name} should have only printable ASCII characters")
        checked[name] = None if given is None else text
    return checked


def _image_size(value: Any) -> Any:
    sides = re.split(r"\s*[xX*\u00d7]\s*", value) if isinstance(value, str) else value
    if not (isinstance(sides, list | tuple) and len(sides) == 2):
        raise ValueError("should be WIDTHxHEIGHT in pixels, such as 1280x720")
    return sides


Varied = Literal["concurrency", "request_rate", "load.speed"]  # the keys that a search can vary
Lengths = tuple[int, int]  # the shortest and the longest, in tokens
Tokens = Annotated[Positive, Field(le=MAX_TOKENS)]
HeaderName = Annotated[str, AfterValidator(_header_name)]
_Bounds = Annotated[tuple[float, float], AfterValidator(_ordered)]
_Pixels = Annotated[Positive, Field(le=8192)]


class LoadSettings(ConfigBlock):
    """The keys under `load` that every workload has. Each kind of workload adds its own."""

    file: str | None = None
    isl: Tokens = 1024
    osl: Tokens = 1024
    input_bounds: _Bounds = (1, 1)
    output_bounds: _Bounds = (1, 1)
    duration_s: Amount | None = None
    measure: Literal["count", "steady"] = "count"
    tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.02
    arrival: Literal["poisson", "even"] = "poisson"
    api: Literal["completions", "chat"] = "completions"
    prompt_format: Literal["text", "ids"] = "text"
    chat_template: bool = False
    allow_raw_speculation: bool = False
    ignore_eos: bool = True
    running_usage: bool = True
    seed: Count = 0
    prompt_salt: Annotated[str, BeforeValidator(str), Field(pattern=r"^\w{1,32}$")] | None = None
    goodput: dict[Literal["ttft_ms", "tpot_ms", "e2el_ms"], Amount] = {}
    max_failed_fraction: Fraction = 0.05
    max_prompt_error: Amount = 0.1
    client_processes: Annotated[Positive, Field(le=256)] | None = None
    sample_s: Annotated[float, Field(ge=0, le=3600)] = 1
    body: Annotated[dict[str, Any], AfterValidator(_body)] = {}
    headers: Annotated[dict[str, str | None], BeforeValidator(_headers)] = {}
    images: Annotated[Count, Field(le=256)] = 0  # in each request
    image_size: Annotated[tuple[_Pixels, _Pixels], BeforeValidator(_image_size)] = (512, 512)

    @property
    def templated(self) -> bool:
        """Whether the prompts get the chat template, from us or from the server."""
        return self.chat_template or self.api == "chat"

    @property
    def sent_headers(self) -> tuple[tuple[str, str], ...]:
        """The last spelling of a name wins, and null removes a header that an earlier layer set."""
        headers = {name.title(): value for name, value in self.headers.items()}
        return tuple(sorted((name, value) for name, value in headers.items() if value is not None))

    @property
    def salt(self) -> str | None:
        return None if self.prompt_salt == NO_SALT else self.prompt_salt

    def changed(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of these settings that differ from their defaults."""
        fields = type(self).model_fields
        return {name: getattr(self, name) for name in names if getattr(self, name) != fields[name].default}


@dataclass(frozen=True)
class Load:
    """The requests of one point: a workload, at one concurrency or rate."""

    settings: LoadSettings = field(repr=False, hash=False)  # a `Workload`; they can hold secrets
    input_tokens: Lengths | None  # None if the workload has prompts or lengths of its own
    output_tokens: Lengths | None
    num_requests: int
    concurrency: int | None = None  # None in an open loop with no cap
    warmup_requests: int = 0
    request_rate: float | None = None
    loadgen: str = "builtin"
    limits: tuple[tuple[str, float], ...] = ()  # a steady point goes on until it is clear if they are met
    profile: tuple[float, float] | None = None  # after how many seconds the profiler starts, and for how many
    own_content: dict[str, Any] = field(default_factory=dict, hash=False)  # what the kind adds to the id
    schedule_s: float | None = None  # when the last request is due, if the workload sets its own pace
    sends_cache_salt: bool = False  # set for one measurement, on a server that is seen to obey that field

    def with_settings(self, **changes: Any) -> Self:
        return replace(self, settings=self.settings.model_copy(update=changes))

    @property
    def trace_speed(self) -> float | None:
        """How many times faster than it was recorded a trace is sent, if it is sent at its own pace."""
        return self.own_content.get("trace_speed")

    def at_speed(self, speed: float) -> Self:
        assert self.trace_speed and self.schedule_s is not None
        faster, own = speed / self.trace_speed, self.own_content | {"trace_speed": speed}
        return replace(self.with_settings(speed=speed), own_content=own, schedule_s=self.schedule_s / faster)

    @property
    def is_steady(self) -> bool:
        return self.settings.measure == "steady"

    @property
    def is_paced(self) -> bool:
        return self.schedule_s is not None

    @property
    def is_open_loop(self) -> bool:
        return bool(self.request_rate) or self.is_paced

    @property
    def open_ended(self) -> bool:
        """Whether the clock or the measurement ends the point. `num_requests` is then only a cap."""
        return self.is_steady or self.settings.duration_s is not None

    @property
    def planned_requests(self) -> int | None:
        """None if the point is open-ended and nobody gave it a cap."""
        return None if self.open_ended and self.num_requests == MAX_REQUESTS else self.num_requests

    @property
    def expected_requests(self) -> int:
        """How many timed requests will be sent. It is a guess if the point is open-ended."""
        if not self.open_ended or self.is_paced:
            return self.num_requests
        arrivals = ceil((self.request_rate or 0) * (self.settings.duration_s or OPEN_LOOP_S))
        return min(arrivals or _USUAL_ROUNDS * (self.concurrency or 1), self.num_requests)

    def seed(self, repeat: int) -> int:
        """Two points get different random numbers, while the arms of one comparison get the same ones."""
        settings, own = self.settings, self.own_content
        shape = (
            self.input_tokens,
            self.output_tokens,
            self.concurrency,
            self.request_rate,
            self.num_requests,
        )
        form = (settings.api, settings.prompt_format, settings.templated)
        form_of_kind = (own.get("shared_prefix_tokens", 0), self.trace_speed)
        return int(digest(shape, form + form_of_kind, settings.seed, repeat), 16)

    @cached_property
    def content(self) -> dict[str, Any]:
        """What counts towards an id. Whatever is at its default is left out, and secrets are hidden."""
        settings, planned = self.settings, set_fields(self)
        for name in ("settings", "own_content", "schedule_s"):
            planned.pop(name, None)
        # Any header but a credential may change what the server does, so it counts even though it is hidden.
        headers = {
            name: HIDDEN if is_credential(name, text) else text for name, text in settings.sent_headers
        }
        common = {name: getattr(settings, name) for name in _DEFAULTS} | {
            "chat_template": settings.templated,
            "goodput": sorted(settings.goodput.items()) or {},
            "body": hide_values(settings.body),
            "headers": headers,
        }
        if not settings.images:
            del common["image_size"]
        changed = {name: value for name, value in common.items() if value != _DEFAULTS[name]}
        content = planned | changed | self.own_content
        return {
            name: content[name] for name in sorted(content, key=lambda name: _PLACES.get(name, len(_PLACES)))
        }

    @property
    def secrets(self) -> set[str]:
        headers = {f"headers.{name}": value for name, value in self.settings.sent_headers}
        return secrets_in([json.dumps(self.settings.model_dump(mode="json", exclude={"headers"}))], headers)


_DEFAULTS = {
    name: field.default for name, field in LoadSettings.model_fields.items() if name not in _IN_NO_ID
}


@dataclass(frozen=True)
class Counts:
    """How many requests a point sends: `per_user` times its concurrency, and no fewer than `at_least`."""

    per_user: int = 0
    at_least: int = 0
    available: int | None = None  # a file's requests are sent once each at most, and all if no count is given

    def at(self, concurrency: int | None, rate: float | None = None) -> int:
        count = max(self.per_user * (concurrency or 0), self.at_least)
        if self.available:
            return min(count or self.available, self.available)
        return count or ceil((rate or 0) * OPEN_LOOP_S)
