"""Merges the layers of settings that apply to a cell into one set of flags, environment and runtime."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from sweep.config.formula import Formula, uses_variable
from sweep.config.run import Config
from sweep.config.schema import Settings
from sweep.core.errors import UsageError
from sweep.core.fields import expanded, is_range, words_of_list
from sweep.engines import get_engine
from sweep.engines.base import as_mapping
from sweep.plan.cells import Cell
from sweep.plan.reserved import layout_flags, refuse_reserved

_OTHER_SETTINGS = set(Settings.model_fields) - {"when", "args", "env"}
_CACHE_RESET = "the cache reset between points"


class Recipe:
    """A cell's settings, and the layers that set each one. Formulas are not yet worked out."""

    def __init__(self, cell: Cell, config: Config) -> None:
        self.engine = get_engine(cell.engine.name)
        self.flags: dict[str, Any] = {}
        self.spellings: dict[str, str] = {}
        self.env: dict[str, Any] = {}
        self.settings: dict[str, Any] = {}
        self.origins: dict[str, list[str]] = defaultdict(list)
        self.layers: set[str] = set()  # those whose conditions hold
        self.setters: dict[
            str, str
        ] = {}  # for each `--flag`, `$VARIABLE` or setting, the key that decides it
        self.replaced: dict[str, str] = {}  # for each key that lost, the key that replaced it
        self.idle_removals: list[str] = []  # keys whose null found nothing to remove
        self.impossible = cell.sizes.problem  # why the layout cannot be, which an axis may be to blame for
        try:
            self.apply("the layout", layout_flags(cell), {})
        except ValueError as error:
            if not cell.combination.values:
                raise UsageError(f"grid.{cell.row_name}: {error}.") from None
            self.impossible = self.impossible or str(error)
        for origin, layer in layers_of(cell, config):
            if layer.when.holds(cell.facts) and (cell.is_worker or layer.when.role):
                self.layers.add(origin)
                refuse_reserved(cell, origin, layer)
                self.apply(origin, layer.args, layer.env)
                for name in _OTHER_SETTINGS & layer.model_fields_set:
                    self.settings[name] = getattr(layer, name)
                    self.origins[name].append(origin)
                    self._credit(name, f"{origin}.{name}")
        if cell.is_worker and self.engine.has_prefix_cache(self.flags):
            self.apply(_CACHE_RESET, {}, self.engine.cache_reset_env)

    def depends_on(self, variable: str) -> bool:
        return uses_variable([self.flags, self.env], variable)

    def with_fixed_acceptance(self, length: float) -> "Recipe":
        fixed = deepcopy(self)
        fixed.apply("acceptance_length", *self.engine.fixed_acceptance(length))
        return fixed

    def apply(self, origin: str, args: Mapping[str, Any], env: Mapping[str, Any]) -> None:
        for spelling in self._wholes_before_their_keys(args):
            name, value = self.engine.canonical(spelling, args[spelling])
            key, slot, before = f"{origin}.args.{spelling}", f"--{name}", dict(self.flags)
            value = self._with_ranges_expanded(key, name, value)
            self._drop_keys_of(name, origin)
            try:
                as_mapping(value)
                name, value = self._within_json_flag(name, value)
            except ValueError:
                raise UsageError(f"{key} starts with {{, but is not valid JSON.") from None
            _set(self.flags, name, value)
            self._credit(slot, key, idle=args[spelling] is None and self.flags == before)
            if "." in name:  # vLLM's own documents write these with underscores
                self.spellings[name] = spelling.lstrip("-")
            self.origins[f"--{name}"].append(_describe(origin, value))
        for name, value in env.items():
            key = origin if origin == _CACHE_RESET else f"{origin}.env.{name}"
            self._credit(f"${name}", key, idle=value is None and name not in self.env)
            _set(self.env, name, value)
            self.origins[name].append(_describe(origin, value))

    def _with_ranges_expanded(self, key: str, flag: str, value: Any) -> Any:
        """A flag that takes several numbers may be given them as a range, or as a list that was typed."""
        if self.engine.list_flags.fullmatch(flag) and "." not in flag and isinstance(value, str):
            value = words_of_list(value) or value
        if is_range(value):
            raise UsageError(
                f"{key} is a range, and one server takes one value. "
                f"For one server with each, write +axes.args.{flag}={value} instead."
            )
        try:
            return expanded(value) if isinstance(value, list) else value
        except ValueError as error:
            raise UsageError(f"{key}: {error}.") from None

    def _wholes_before_their_keys(self, args: Mapping[str, Any]) -> list[str]:
        """Within one layer, `a.b` edits `a`, whichever of them is written first."""
        if not any("." in spelling for spelling in args):
            return list(args)
        names = {spelling: self.engine.canonical(spelling, None)[0] for spelling in args}
        return sorted(args, key=lambda s: sum(names[s].startswith(f"{other}.") for other in names.values()))

    def _drop_keys_of(self, flag: str, origin: str) -> None:
        """To set or remove `attention-config` also removes an earlier `attention-config.backend`."""
        if not self.spellings:
            return
        for name in [name for name in self.flags if name.startswith(f"{flag}.")]:
            del self.flags[name]
            self.origins[f"--{name}"].append(_describe(origin, None))

    def _credit(self, slot: str, key: str, idle: bool = False) -> None:
        if idle:
            self.idle_removals.append(key)
            return
        for earlier in [each for each in self.setters if each == slot or each.startswith(f"{slot}.")]:
            self.replaced[self.setters.pop(earlier)] = key
        self.setters[slot] = key

    def _within_json_flag(self, name: str, value: Any) -> tuple[str, Any]:
        """If an earlier layer set `speculative-config`, then `speculative-config.method` edits that JSON."""
        flag, *keys = name.split(".")
        whole = deepcopy(as_mapping(self.flags.get(flag))) if keys else None
        if whole is None:
            return name, value
        inner = whole
        for key in keys[:-1]:
            inner[key] = as_mapping(inner.get(key)) or {}
            inner = inner[key]
        _set(inner, keys[-1], _as_json(value))
        return flag, whole


def layers_of(cell: Cell, config: Config) -> Iterator[tuple[str, Settings]]:
    """Each layer of settings, after its name. A later layer overrides an earlier one."""
    for group, option in (("engine", cell.engine), ("hardware", cell.hardware), ("model", cell.model)):
        for name, layer in option.recipe.items():
            yield f"{group}.{option.name}.recipe.{name}", layer
    for name, layer in config.router.recipe.items():
        yield f"router.recipe.{name}", layer
    for name, layer in config.recipe.items():
        yield f"recipe.{name}", layer
    yield f"grid.{cell.row_name}", cell.row.model_copy(update={"when": Settings().when})
    if block := {"prefill": cell.row.prefill, "decode": cell.row.decode}.get(cell.role):
        yield f"grid.{cell.row_name}.{cell.role}", Settings.model_construct(args=block.args, env=block.env)
    yield f"arms.{cell.arm_name}", cell.arm
    yield "server", config.server
    yield "axes", cell.combination.layer  # last, so that the column `axes` is always what ran
    if block:
        yield f"axes.{cell.role}", cell.combination.layer_of(f"{cell.role}.")


def _set(values: dict[str, Any], name: str, value: Any) -> None:
    if value is None:
        values.pop(name, None)
    else:
        values[name] = value


def _as_json(value: Any) -> Any:
    """Flag values are kept as text, but inside a JSON flag a `5` has to be a number."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _describe(origin: str, value: Any) -> str:
    if isinstance(value, Formula):
        return f"{origin}, as $({value.text})"
    return f"{origin}, which removes it" if value is None else origin
