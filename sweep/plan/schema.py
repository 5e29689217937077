"""The config keys that describe servers, grid rows and evals. docs/experiments.md explains each one."""

# ruff: noqa: RUF012 - pydantic copies mutable defaults
import re
import shlex
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sweep.plan.fields import Amount, ConfigBlock, Count, Fraction, Positive, Several
from sweep.plan.formula import parse_formulas
from sweep.plan.load_settings import LoadSettings, Swept
from sweep.plan.values.eval import EvalKind


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _environment(env: dict[str, Any]) -> dict[str, Any]:
    for name in env:
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise ValueError(f"'{name}' is not a valid name for an environment variable")
    return env


def _axes(axes: Any) -> Any:
    """An axis that is null is dropped. A null among its values leaves the flag or variable out."""
    if not isinstance(axes, dict):
        return axes
    return parse_formulas({name: values for name, values in axes.items() if values is not None})


Keyword = Annotated[str, AfterValidator(str.lower)]
Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
Values = Annotated[dict[str, Any], BeforeValidator(parse_formulas)]


class When(ConfigBlock):
    """Conditions that must all hold. A condition with several values holds if any of them matches."""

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


class Settings(ConfigBlock):
    """One layer of changes to a server. In `args` and `env`, null removes what an earlier layer set."""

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
    precision: Keyword | None = None


class Axes(ConfigBlock):
    """The values to try for some settings. The grid runs once for each combination of them."""

    args: Annotated[dict[str, Several[Any]], BeforeValidator(_axes)] = {}
    env: Annotated[dict[str, Several[Any]], BeforeValidator(_axes), AfterValidator(_environment)] = {}
    image: Several[str] = ()

    @property
    def choices(self) -> dict[str, tuple[Any, ...]]:
        """The values of each axis, by the name that the column `axes` gives it."""
        named = {f"args.{flag.lstrip('-')}": values for flag, values in self.args.items()}
        named |= {f"env.{name}": values for name, values in self.env.items()}
        return named | ({"image": self.image} if self.image else {})


class Option(ConfigBlock):
    """A file in conf/engine, conf/model or conf/hardware."""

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
    """A GPU type. With `gpus_per_node: 0` it is a CPU."""

    generation: Keyword = "unknown"
    vendor: Keyword = "nvidia"
    gpus_per_node: Count
    memory_gb: Amount | None = None
    reported_as: Several[str] = ()
    cpu_architecture: Literal["x86_64", "aarch64"] | None = None

    def is_called(self, reported: str) -> bool:
        """Whether a GPU that reports this name is of this type.

        Whole words must match, so "NVIDIA H100 80GB HBM3" is an `h100`, but "NVIDIA GB200" is not a `b200`.
        """
        words = set(re.findall(r"[a-z0-9]+", reported.lower()))
        return any(set(re.findall(r"[a-z0-9]+", n.lower())) <= words for n in self.reported_as or [self.name])


class GridRow(Swept, Settings):
    tp: Annotated[Positive, Field(le=1024)] = 1
    ep: Positive = 1
    dp_attention: bool = False
    load: LoadSettings = LoadSettings()

    @model_validator(mode="after")
    def _experts_divide_evenly(self) -> "GridRow":
        if self.tp % self.ep:
            raise ValueError(f"ep ({self.ep}) must divide tp ({self.tp})")
        return self


class EvalSettings(ConfigBlock):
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


class Rule(ConfigBlock):
    """A combination that is known not to work, and that planning therefore refuses."""

    when: When = When()
    unless: When | None = None
    args: dict[str, Any] = {}
    reason: str
