"""What a recipe's files may say. docs/experiments.md explains each key."""

import re
import shlex
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from sweep.plan.formula import parse_formulas
from sweep.plan.values import EvalKind

MOST_CONCURRENCY = 65_536
MOST_REQUESTS = 10_000_000
MOST_TOKENS = 16_000_000

T = TypeVar("T")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _doubling(value: Any) -> Any:
    """`4..48` is 4, 8, 16, 32, 48."""
    if isinstance(value, str) and (ends := re.fullmatch(r"(\d+)\s*\.\.\s*(\d+)", value)):
        first, last = int(ends[1]), int(ends[2])
        if not 0 < first <= last:
            raise ValueError("a range runs from 1 or more upwards, such as 1..64")
        return [*(first << step for step in range(last.bit_length()) if first << step < last), last]
    return _listed(value)


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str) and "," in value:
        raise ValueError(f"should be a number; write a list as [{value}]")
    return value


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _environment(env: dict[str, Any]) -> dict[str, Any]:
    for name in env:
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise ValueError(f"'{name}' is not a valid name for an environment variable")
    return env


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if not 0 < bounds[0] <= bounds[1] <= 100:
        raise ValueError("should be [lowest, highest] multiples of the length, such as [0.8, 1.0]")
    return bounds


Count = Annotated[int, BeforeValidator(_not_a_flag)]
Positive = Annotated[Count, Field(gt=0)]
Amount = Annotated[float, BeforeValidator(_not_a_flag), Field(gt=0, allow_inf_nan=False)]
Keyword = Annotated[str, AfterValidator(str.lower)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Tokens = Annotated[Positive, Field(le=MOST_TOKENS)]
Requests = Annotated[Count, Field(ge=0, le=MOST_REQUESTS)]
Several = Annotated[tuple[T, ...], BeforeValidator(_listed), Field(min_length=1)]
Concurrencies = Annotated[
    tuple[Annotated[Positive, Field(le=MOST_CONCURRENCY)], ...],
    BeforeValidator(_doubling),
    Field(min_length=1),
]
Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
Values = Annotated[dict[str, Any], BeforeValidator(parse_formulas)]
Bounds = Annotated[tuple[float, float], AfterValidator(_ordered)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, data: Any) -> Any:
        if data is None:
            return {}
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}


class When(Section):
    """Conditions that must all hold. A list means any of these."""

    model: Several[str] = ()
    precision: Several[Keyword] = ()
    hardware: Several[str] = ()
    generation: Several[Keyword] = ()
    vendor: Several[Keyword] = ()
    engine: Several[str] = ()
    workload: Several[str] = ()
    row: Several[str] = ()
    arm: Several[str] = ()
    parallelism: Several[Literal["tp", "tp_ep", "dp_attention"]] = ()
    tp: Several[int] = ()
    ep: Several[int] = ()
    dp_attention: Several[bool] = ()
    isl: Several[int] = ()
    osl: Several[int] = ()

    def holds(self, facts: dict[str, Any]) -> bool:
        return all(facts[name] in getattr(self, name) for name in self.model_fields_set)


class Settings(Section):
    """Changes to a server. In `args` and `env`, null removes."""

    when: When = When()
    args: Values = {}
    env: Annotated[Values, AfterValidator(_environment)] = {}
    command: Words | None = None
    image: str | None = None
    requirements: Words | None = None
    bare_requirements: Words | None = None
    skip_packages: Words | None = None
    source: str | None = None
    mounts: Words | None = None
    acceptance_length: Annotated[Amount, Field(ge=1)] | None = None


class Arm(Settings):
    engine: str | None = None
    checkpoint: str | None = None


class Option(Section):
    name: str
    recipe: dict[str, Settings] = {}


class Model(Option):
    checkpoint: str
    precision: Keyword
    weights_gb: Amount | None = None
    context: Positive | None = None
    floors: dict[Literal["sglang", "inferencex"], Fraction] = {}
    inferencex_recipes: dict[str, str] = {}


class Hardware(Option):
    generation: Keyword = "unknown"
    vendor: Keyword = "nvidia"
    gpus_per_node: Annotated[Count, Field(ge=0)]
    memory_gb: Amount | None = None
    reported_as: Several[str] = ()
    cpu_architecture: Literal["x86_64", "aarch64"] | None = None

    def is_called(self, reported: str) -> bool:
        """`h100` is "NVIDIA H100 80GB HBM3", and `b200` is not "NVIDIA GB200"."""
        words = set(re.findall(r"[a-z0-9]+", reported.lower()))
        return any(set(re.findall(r"[a-z0-9]+", n.lower())) <= words for n in self.reported_as or [self.name])


class LoadSettings(Section):
    prompts: Literal["random", "file", "trace"] = "random"
    file: str | None = None
    isl: Tokens = 1024
    osl: Tokens = 1024
    input_bounds: Bounds = (1, 1)
    output_bounds: Bounds = (1, 1)
    requests_per_user: Annotated[Count, Field(ge=0, le=10_000)] = 0
    warmups_per_user: Annotated[Count, Field(ge=0, le=10_000)] = 0
    num_requests: Annotated[Requests, Field(gt=0)] | None = None
    warmup_requests: Requests | None = None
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
    seed: Annotated[Count, Field(ge=0)] = 0
    goodput: dict[Literal["ttft_ms", "tpot_ms", "e2el_ms"], Amount] = {}
    max_failed_fraction: Fraction = 0.05
    max_prompt_error: Amount = 0.1
    client_processes: Annotated[Positive, Field(le=256)] | None = None


class Workload(LoadSettings):
    name: str


class Axes(Section):
    """What a row sweeps. At the top level, each replaces that value on every row."""

    concurrency: Concurrencies | None = None
    request_rate: Several[Amount] | None = None
    isl: Several[Tokens] | None = None
    osl: Several[Tokens] | None = None
    num_requests: Annotated[Requests, Field(gt=0)] | None = None
    warmup_requests: Requests | None = None
    repeats: Positive | None = None


class GridRow(Axes, Settings):
    tp: Annotated[Positive, Field(le=1024)] = 1
    ep: Positive = 1
    dp_attention: bool = False
    load: LoadSettings = LoadSettings()

    @model_validator(mode="after")
    def _experts_divide_evenly(self) -> "GridRow":
        if self.tp % self.ep:
            raise ValueError(f"ep ({self.ep}) must divide tp ({self.tp})")
        return self


class EvalSettings(Section):
    name: str
    kind: EvalKind
    protocol: Literal["sglang", "inferencex"] | None = None
    questions: Positive | None = None
    concurrency: Annotated[Positive, Field(le=4096)] | None = None
    floor: Fraction | None = None
    data: str | None = None
    when: When = When()
    at: Literal["each_server", "highest_and_median"] = "each_server"
    min_concurrency: Positive = 1


class Rule(Section):
    """Something that cannot work."""

    when: When = When()
    unless: When | None = None
    args: dict[str, Any] = {}
    reason: str
