"""The config keys that describe servers and grid rows. docs/experiments.md explains each one."""

# ruff: noqa: RUF012 - pydantic copies mutable defaults
import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sweep.config.formula import parse_formulas
from sweep.config.load_settings import LoadBlock, Swept
from sweep.core.fields import Amount, ConfigBlock, Count, Fraction, Positive, Several
from sweep.engines.base import Layout
from sweep.model.conditions import Keyword, When

MAX_GPUS = 1024  # for the workers of one role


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


Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
Values = Annotated[dict[str, Any], BeforeValidator(parse_formulas)]
Environment = Annotated[Values, AfterValidator(_environment)]
Size = Annotated[Positive, Field(le=1024)]


class Settings(ConfigBlock):
    """One layer of changes to a server. In `args` and `env`, null removes what an earlier layer set."""

    when: When = When()
    args: Values = {}
    env: Environment = {}
    command: Words | None = None
    image: str | None = None
    requirements: Words | None = None
    bare_requirements: Words | None = None
    skip_packages: Words | None = None
    packages: Words | None = None
    source: str | None = None
    ref: str | None = None
    mounts: Words | None = None
    acceptance_length: Annotated[Amount, Field(ge=1)] | None = None


class Arm(Settings):
    engine: str | None = None
    checkpoint: str | None = None
    precision: Keyword | None = None

    @model_validator(mode="after")
    def _roles_share_a_model(self) -> "Arm":
        if self.when.role and (self.engine or self.checkpoint or self.precision):
            raise ValueError(
                "all roles share one engine, checkpoint and precision, so it cannot have when.role"
            )
        return self


class _CommonAxes(ConfigBlock):
    args: Annotated[dict[str, Several[Any]], BeforeValidator(_axes)] = {}
    env: Annotated[dict[str, Several[Any]], BeforeValidator(_axes), AfterValidator(_environment)] = {}
    replicas: Several[Size] = ()

    @property
    def choices(self) -> dict[str, tuple[Any, ...]]:
        """The values of each axis, by the name that the column `axes` gives it."""
        named = {f"args.{flag.lstrip('-')}": values for flag, values in self.args.items()}
        named |= {f"env.{name}": values for name, values in self.env.items()}
        for key, own in self:
            if isinstance(own, _CommonAxes):
                named |= {f"{key}.{name}": values for name, values in own.choices.items()}
            elif isinstance(own, tuple) and own:
                named[key] = own
        return named


class RoleAxes(_CommonAxes):
    tp: Several[Size] = ()
    ep: Several[Size] = ()
    pp: Several[Size] = ()
    dp: Several[Size] = ()
    dp_attention: Several[bool] = ()


class Axes(_CommonAxes):
    """The values to try for some settings. The grid runs once for each combination of them."""

    image: Several[str] = ()
    ref: Several[str] = ()
    prefill: RoleAxes = RoleAxes()
    decode: RoleAxes = RoleAxes()


class Option(ConfigBlock):
    """A file in conf/engine, conf/router, conf/model or conf/hardware."""

    name: str
    recipe: dict[str, Settings] = {}


class Model(Option):
    checkpoint: str
    precision: Keyword
    weights_gb: Amount | None = None
    context: Positive | None = None
    floors: dict[Literal["sglang", "inferencex"], Fraction] = {}
    inferencex_recipes: dict[str, str] = {}


class PeakSettings(ConfigBlock):
    """What one GPU can do at the most."""

    memory_tb_s: Amount
    bf16_tflops: Amount
    fp8_tflops: Amount | None = None
    int8_tflops: Amount | None = None
    fp4_tflops: Amount | None = None
    not_for: Several[str] = ()


class Hardware(Option):
    """A GPU type. With `gpus_per_node: 0` it is a CPU."""

    generation: Keyword = "unknown"
    vendor: Keyword = "nvidia"
    gpus_per_node: Count
    memory_gb: Amount | None = None
    peaks: PeakSettings | None = None
    reported_as: Several[str] = ()
    cpu_architecture: Literal["x86_64", "aarch64"] | None = None

    def is_called(self, reported: str) -> bool:
        """Whether a GPU that reports this name is of this type.

        Whole words must match, so "NVIDIA H100 80GB HBM3" is an `h100`, but "NVIDIA GB200" is not a `b200`.
        """
        words = set(re.findall(r"[a-z0-9]+", reported.lower()))
        return any(set(re.findall(r"[a-z0-9]+", n.lower())) <= words for n in self.reported_as or [self.name])


class Sizes(ConfigBlock):
    """How many workers there are, and how each one divides the model among its GPUs."""

    replicas: Size = 1
    tp: Size = 1
    ep: Positive = 1
    pp: Size = 1
    dp: Size = 1
    dp_attention: bool = False

    @property
    def layout(self) -> Layout:
        return Layout(self.tp, self.ep, self.dp_attention, self.pp, self.dp)

    @property
    def problem(self) -> str | None:
        if self.dp_attention and self.dp > 1:
            return "dp_attention already makes each of the tp GPUs a data-parallel rank, so dp must be 1"
        if self.tp * self.dp % self.ep:
            return f"ep ({self.ep}) must divide tp ({self.tp})" + f" x dp ({self.dp})" * (self.dp > 1)
        if (gpus := self.replicas * self.layout.gpus) > MAX_GPUS:
            return f"tp x pp x dp x replicas is {gpus:,}, and the limit is {MAX_GPUS:,}"
        return None

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if problem := self.problem:
            raise ValueError(problem)
        return self


class RoleBlock(Sizes):
    """A row's prefill workers, or its decode workers."""

    args: Values = {}
    env: Environment = {}


class GridRow(Swept, Settings, Sizes):
    prefill: RoleBlock | None = None
    decode: RoleBlock | None = None
    routed: bool = False
    spread_workers: bool | Literal["by_role"] = False
    load: LoadBlock = LoadBlock()

    @model_validator(mode="after")
    def _has_both_roles_or_neither(self) -> Self:
        if (self.prefill is None) != (self.decode is None):
            raise ValueError("should have both prefill and decode, or neither")
        changed = [name for name, field in Sizes.model_fields.items() if getattr(self, name) != field.default]
        if self.prefill and changed:
            raise ValueError(f"has prefill and decode, so {changed[0]} belongs inside those")
        return self


class PublishedCommand(ConfigBlock):
    flags: Words
    env: dict[str, str] = {}


class Published(ConfigBlock):
    """The recipe of vllm-project/recipes that `init` started from. It changes no server."""

    recipe: str  # its name there, which all its variants share
    variant: str
    is_only_variant: bool = False
    checkpoint: str
    hardware: str
    strategies: dict[str, PublishedCommand]


class Rule(ConfigBlock):
    """A combination that is known not to work, and that planning therefore refuses."""

    when: When = When()
    unless: When | None = None
    args: dict[str, Any] = {}
    reason: str
