"""A published recipe for one checkpoint and GPU type, wherever it was read from."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sweep.config.schema import Sizes
from sweep.engines.base import Engine, Layout
from sweep.recipes.screening import flag_objection, shown, variable_objection

MAX_FILE_BYTES = 2**22

_SHORT_FLAGS = {
    **{name: name for name in ("tp", "dp", "pp", "ep", "pcp")},  # which the engine knows
    "ac": "attention-config",
    "cc": "compilation-config",
    "sc": "speculative-config",
    "q": "quantization",
    "dcp": "decode-context-parallel-size",
}
_ABBREVIATIONS = {"speculative-algo": "speculative-algorithm"}
# With these, a recipe joins the nodes of one server. The runner does that in its own way.
_RANK_FLAGS = re.compile(r"headless|data-parallel-(size-local|address|start-rank|rpc-port|hybrid-lb)")
_IMAGE = re.compile(r"[a-z0-9][\w.:/-]*(@sha256:[0-9a-f]{64})?", re.ASCII)


class NoRecipe(Exception):
    """The message says why, as a clause."""


@dataclass(frozen=True)
class Strategy:
    """One published command: a layout, and the other flags and the variables that go with it."""

    name: str = field(compare=False)
    layout: Layout
    flags: dict[str, Any]
    env: dict[str, str]
    image: str | None
    notes: list[str] = field(default_factory=list, compare=False)  # on the settings that were left out


@dataclass(frozen=True)
class SpeculationMode:
    name: str
    flags: dict[str, Any]
    strategies: Sequence[str] = ()  # those that it works with, if not all


@dataclass
class PublishedRecipe:
    """All that it holds has been screened. `notes` says what was left out, and why."""

    engine: Engine
    origin: str
    checkpoint: str
    name: str = ""
    variant: str = "default"
    is_only_variant: bool = False
    precision: str | None = None
    context: int | None = None
    strategies: list[Strategy] = field(default_factory=list)  # the recommended one is the first
    modes: list[SpeculationMode] = field(default_factory=list)
    spellings: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add_strategy(
        self, name: str, words: Sequence[str], env: Mapping[str, str], image: str | None
    ) -> None:
        """`words` are those that follow the engine's own command. Raises ValueError if they are of no use."""
        flags = read_flags(self.engine, words)
        if flags.get("disaggregation-mode"):
            raise ValueError("it is one half of a deployment with prefill and decode")
        sizes = self.engine.sizes(flags)
        if problem := Sizes.model_construct(**sizes).problem:
            raise ValueError(problem)
        self.spellings |= spellings_in(self.engine, words)
        layout = Layout(**sizes)
        unneeded = self.engine.layout_flag_names.difference(self.engine.layout_flags(layout))
        idle = [flag for flag, value in flags.items() if flag in unneeded and value is True]
        flags, notes = _screened(without_placement(self.engine, flags), flag_objection, "--")
        notes += [_left_out(f"--{flag}", "it does nothing in this layout") for flag in idle]
        variables, variable_notes = _screened(env, variable_objection, "The variable ")
        image = image and image.removeprefix("docker pull ")  # as one published recipe writes it
        if image and (".." in image or not _IMAGE.fullmatch(image)):
            image = None
            notes.append(_left_out("The recipe's image", "it is not the name of an image"))
        name = unused(identifier(name), [strategy.name for strategy in self.strategies])
        strategy = Strategy(name, layout, flags, variables, image, notes + variable_notes)
        if strategy in self.strategies:
            raise ValueError(f"it is the same as {self.strategies[self.strategies.index(strategy)].name}")
        self.strategies.append(strategy)

    def add_mode(self, name: str, words: Sequence[str], strategies: Sequence[str] = ()) -> None:
        try:
            written = without_placement(self.engine, read_flags(self.engine, words))
            flags, notes = _screened(written, flag_objection, "--")
            if self.engine.speculation(flags):
                self.modes.append(SpeculationMode(identifier(name), flags, strategies))
            self.notes += notes
        except (TypeError, ValueError) as error:
            self.leave_out(f"The speculation mode {shown(name)}", shown(error))

    def leave_out(self, what: str, why: object) -> None:
        self.notes.append(_left_out(what, why))


def _screened(
    settings: Mapping[str, Any], objection_to: Callable[[str, Any], str | None], prefix: str
) -> tuple[dict[str, Any], list[str]]:
    """The settings that pass, and a note on each of the others."""
    kept, notes = {}, []
    for name, value in settings.items():
        if objection := objection_to(name, value):
            notes.append(_left_out(prefix + shown(name), objection))
        else:
            kept[name] = value
    return kept, notes


def _left_out(what: str, why: object) -> str:
    return f"{what} is left out, because {why}."


def read_flags(engine: Engine, words: Sequence[str]) -> dict[str, Any]:
    """Each flag's value: True for a switch, or else its word or words. Raises ValueError for a stray word."""
    groups: list[list[str]] = []
    for word in words:
        if level := re.fullmatch(r"-O(\d)", word):
            groups.append(["optimization-level", level[1]])
        elif re.match(r"--|-[a-zA-Z]", word):
            name, *attached = re.split(r"=| +", word, maxsplit=1)  # a few recipes have both in one word
            groups.append([_long_name(name), *attached])
        elif groups:
            groups[-1].append(word)
        else:
            raise ValueError(f"'{shown(word)}' stands where a flag should")
    flags = {}
    for name, *values in groups:
        name, value = engine.canonical(name, values if len(values) > 1 else next(iter(values), True))
        flags[_ABBREVIATIONS.get(name, name)] = value
    return flags


def spellings_in(engine: Engine, words: Sequence[str]) -> dict[str, str]:
    """How the dotted flags are written, such as `attention_config.backend`, by their usual names."""
    found = (re.match(r"--(\w[\w-]*\.[\w.-]+)", word, re.ASCII) for word in words)
    return {engine.canonical(flag[1], "")[0]: flag[1] for flag in found if flag}


def without_placement(engine: Engine, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the flags that the grid's layout and the launch decide."""
    ours = engine.runner_flags | engine.layout_flag_names
    return {flag: value for flag, value in flags.items() if not (flag in ours or _RANK_FLAGS.fullmatch(flag))}


def is_named(checkpoint: str, published: str) -> bool:
    """Whether a published hub name is this checkpoint's. A folder goes by the last part of its path."""
    if not checkpoint.startswith("/"):
        return published.lower() == checkpoint.lower()
    in_hub_cache = f"/models--{published.replace('/', '--')}/snapshots/" in checkpoint
    return in_hub_cache or published.rpartition("/")[2].lower() == checkpoint.rpartition("/")[2].lower()


def identifier(text: str) -> str:
    """The text as the name of a row, a block or a model."""
    name = "_".join(re.findall(r"[a-z0-9]+", text.lower()))[:80]
    return name if name[:1].isalpha() and name not in ("true", "false", "null") else f"m{name}"


def unused(name: str, taken: Sequence[str]) -> str:
    candidates = (f"{name}_{number}" if number > 1 else name for number in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate not in taken)


def _long_name(flag: str) -> str:
    if flag.startswith("--"):
        return flag[2:]
    head, dot, keys = flag[1:].partition(".")
    if head not in _SHORT_FLAGS:
        raise ValueError(f"the short flag {shown(flag)} is not known")
    return _SHORT_FLAGS[head] + dot + keys
