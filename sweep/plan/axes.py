"""Axes: the flags, variables and images that multiply the grid, as in `+axes.args.max-num-seqs=[64,128]`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from sweep.engines.base import as_word
from sweep.plan.formula import as_written
from sweep.plan.schema import Axes, Settings
from sweep.redact import hide_values


@dataclass(frozen=True)
class Combination:
    """One value for each axis. An axis is named `args.FLAG`, `env.NAME` or `image`."""

    values: dict[str, Any]

    @cached_property
    def shown(self) -> tuple[tuple[str, str], ...]:
        """Each axis and its value as text, with secrets hidden."""
        hidden = hide_values(as_written(self.values))
        return tuple((name, as_word(value)) for name, value in hidden.items())

    @cached_property
    def layer(self) -> Settings:
        settings: dict[str, Any] = {"args": {}, "env": {}}
        for axis, value in self.values.items():
            section, _, name = axis.partition(".")
            settings[section] = settings[section] | {name: value} if name else value
        return Settings.model_construct(**settings)

    def __str__(self) -> str:
        return " ".join(f"axes.{name}={value}" for name, value in self.shown)


def combinations(axes: Axes) -> Iterator[Combination]:
    """With no axes there is one combination, which changes nothing."""
    choices = axes.choices
    return (Combination(dict(zip(choices, values, strict=True))) for values in product(*choices.values()))
