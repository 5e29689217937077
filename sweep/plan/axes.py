"""Axes: the settings that multiply the grid, as in `+axes.args.max-num-seqs=[64,128]`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from sweep.analysis.names import own_axes
from sweep.config.formula import as_written
from sweep.config.schema import Axes, Settings, Sizes
from sweep.core.redact import HIDDEN, hide_values
from sweep.engines.base import as_word


@dataclass(frozen=True)
class Combination:
    """One value for each axis.

    An axis is named `args.FLAG`, `env.NAME`, `image` or `replicas`. One role's axes start with its name, as
    `prefill.replicas` and `decode.args.FLAG` do.
    """

    values: dict[str, Any]
    shown: tuple[tuple[str, str], ...]  # each axis and its value as text, with secrets hidden

    @cached_property
    def layer(self) -> Settings:
        return self.layer_of("")

    def layer_of(self, prefix: str) -> Settings:
        """The settings of the axes whose names start with `prefix`."""
        settings: dict[str, Any] = {"args": {}, "env": {}}
        for axis, value in self._under(prefix).items():
            section, _, name = axis.partition(".")
            if section in Settings.model_fields:
                settings[section] = settings[section] | {name: value} if name else value
        return Settings.model_construct(**settings)

    def shown_for(self, *, is_split: bool) -> tuple[tuple[str, str], ...]:
        """The values that apply to a server that has prefill and decode workers, or to one that does not."""
        return tuple(own_axes(dict(self.shown), is_split=is_split).items())

    def resized(self, sizes: Sizes, prefix: str) -> Sizes:
        changes = {axis: value for axis, value in self._under(prefix).items() if axis in Sizes.model_fields}
        return sizes.model_copy(update=changes) if changes else sizes

    def _under(self, prefix: str) -> dict[str, Any]:
        return {
            axis.removeprefix(prefix): value for axis, value in self.values.items() if axis.startswith(prefix)
        }

    def __str__(self) -> str:
        return " ".join(f"axes.{name}={value}" for name, value in self.shown)


def combinations(axes: Axes) -> Iterator[Combination]:
    """With no axes there is one combination, which changes nothing."""
    for chosen in product(*(_labelled(axis, values) for axis, values in axes.choices.items())):
        yield Combination(
            {axis: value for axis, value, _ in chosen}, tuple((a, text) for a, _, text in chosen)
        )


def _labelled(axis: str, values: tuple[Any, ...]) -> Iterator[tuple[str, Any, str]]:
    """Values that look the same once their secrets are hidden are numbered."""
    for number, value in enumerate(values, 1):
        text = as_word(hide_values(as_written(value), axis))
        yield axis, value, f"{text} #{number}" if HIDDEN in text else text
