"""Merges the layers of settings that apply to a cell, and refuses those that the layout or launch decides."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

from sweep.config.formula import Formula, variables_in
from sweep.config.run import Config
from sweep.config.schema import Settings
from sweep.core.errors import UsageError
from sweep.core.fields import expanded, is_range, words_of_list
from sweep.core.files import absolute
from sweep.engines import get_engine
from sweep.engines.base import Flags, Site, as_mapping, as_word
from sweep.model.server import Runtime, RuntimeKind, Server
from sweep.plan.cells import Cell
from sweep.plan.engine_files import config_flags
from sweep.plan.repository import is_url

_OTHER_SETTINGS = set(Settings.model_fields) - {"when", "args", "env"}
_CACHE_RESET = "the cache reset between points"
_ANYWHERE = Site("", "", 0, "")
_ROLE_FLAG = "disaggregation-mode"  # SGLang and Dynamo both call it this
_LEAVE_THE_LAYOUT = ["1", "false", "null"]


class Recipe:
    """A cell's settings, and the layers that set each one. Formulas are not yet worked out."""

    def __init__(self, cell: Cell, config: Config) -> None:
        self.cell, self.config = cell, config
        self.engine = get_engine(cell.engine.name)
        self.flags: dict[str, Any] = {}
        self.spellings: dict[str, str] = {}
        self.env: dict[str, Any] = {}
        self.settings: dict[str, Any] = {}
        self.origins: dict[str, list[str]] = defaultdict(list)
        self.layers: set[str] = set()  # those whose conditions hold
        self.setters: dict[str, str] = {}  # the key that decides each `--flag`, `$VARIABLE` or setting
        self.replaced: dict[str, str] = {}  # for each key that lost, the key that replaced it
        self.idle_removals: list[str] = []  # keys whose null found nothing to remove
        self.impossible = cell.sizes.problem  # why the layout cannot be, which an axis may be to blame for
        try:
            self.apply("the layout", _layout_flags(cell), {})
        except ValueError as error:
            if not cell.combination.values:
                raise UsageError(f"grid.{cell.row_name}: {error}.") from None
            self.impossible = self.impossible or str(error)
        for origin, layer in layers_of(cell, config):
            if layer.when.holds(cell.facts) and (cell.is_worker or layer.when.role):
                self.layers.add(origin)
                _refuse_reserved(cell, origin, layer)
                self.apply(origin, layer.args, layer.env)
                for name in _OTHER_SETTINGS & layer.model_fields_set:
                    self.settings[name] = getattr(layer, name)
                    self.origins[name].append(origin)
                    self._credit(name, f"{origin}.{name}")
        if cell.is_worker and self.engine.has_prefix_cache(self.flags):
            self.apply(_CACHE_RESET, {}, self.engine.cache_reset_env)

    @cached_property
    def variables(self) -> set[str]:
        """Those that its formulas use."""
        return variables_in([self.flags, self.env])

    @cached_property
    def with_fixed_acceptance(self) -> "Recipe":
        fixed = Recipe(self.cell, self.config)
        fixed.apply("acceptance_length", *self.engine.fixed_acceptance(self.settings["acceptance_length"]))
        return fixed

    # A plan may build thousands of servers from one recipe, and these are the same in all of them.

    @cached_property
    def runtime(self) -> Runtime:
        return runtime_for(self.settings, self.config)

    @cached_property
    def weight_folders(self) -> dict[str, str]:
        return {name: _folder(f"weights.{name}", folder) for name, folder in self.config.weights.items()}

    @cached_property
    def checkpoint(self) -> str:
        name = self.cell.model.checkpoint
        return self.weight_folders.get(name) or name_or_folder(name)

    def apply(self, origin: str, args: Mapping[str, Any], env: Mapping[str, Any]) -> None:
        for spelling in self._parents_first(args):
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

    def _parents_first(self, args: Mapping[str, Any]) -> list[str]:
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


def runtime_for(settings: dict[str, Any], config: Config, kind: RuntimeKind | None = None) -> Runtime:
    """Keeps only the settings that the chosen runtime uses, so that the others do not affect any id."""
    kind, packages = kind or config.runtime.kind, settings.get("packages", ())
    source, ref = _source_and_ref(settings)
    if kind == "host":
        return Runtime(source=source, ref=ref, packages=packages)
    needed = "requirements" if kind == "venv" else "image"
    if not settings.get(needed):
        raise UsageError(f"runtime={kind} needs server.{needed}, and no recipe sets it for this server.")
    if kind == "venv":
        names = ("requirements", "bare_requirements", "skip_packages")
        return Runtime(
            kind,
            source=source,
            ref=ref,
            packages=packages,
            **{name: settings.get(name, ()) for name in names},
        )
    mounts = tuple(_mount(mount) for mount in settings.get("mounts", ()))
    options = config.runtime.options
    return Runtime(
        kind, settings["image"], source=source, ref=ref, packages=packages, mounts=mounts, options=options
    )


def _source_and_ref(settings: dict[str, Any]) -> tuple[str | None, str | None]:
    """Without a ref, a URL is at its default branch, and a folder is as it is."""
    source, ref = settings.get("source"), settings.get("ref")
    if ref == "":
        raise UsageError("ref is empty. Give a branch, a tag, a commit or pull/N/head.")
    if source is None:
        if ref:
            raise UsageError("ref needs a repository. Add +server.source=FOLDER_OR_URL.")
        return None, None
    if is_url(source):
        return source, ref or "HEAD"
    return _folder("source", source), ref


def _mount(mount: str) -> str:
    outside, colon, inside = mount.partition(":")
    outside = _folder("mounts", outside)
    return f"{outside}:{inside if colon else outside}"


def _folder(key: str, path: str) -> str:
    """Makes the path absolute, as the server starts in another folder. It need not exist on this machine."""
    if not path:
        raise UsageError(f"{key} should be a folder.")
    return str(absolute(path))


def name_or_folder(name: str) -> str:
    return _folder(name, name) if name.startswith((".", "~")) or (name and Path(name).exists()) else name


def _layout_flags(cell: Cell) -> Flags:
    """The flags that a role starts from. Raises ValueError for a layout that the engine does not have."""
    engine, router = get_engine(cell.engine.name), cell.router
    if router and not cell.is_worker:
        return router.no_retries if cell.role == "router" else {}
    role = {} if cell.role == "aggregated" else engine.role_flags(cell.role)
    return {
        **engine.layout_flags(cell.layout),
        **role,
        **(router.worker_flags(engine, cell.role) if router else {}),
    }


def _refuse_reserved(cell: Cell, origin: str, layer: Settings) -> None:
    engine, router = get_engine(cell.engine.name), cell.router
    flags, variables = _set_at_launch(cell)
    for spelling, value in layer.args.items():
        name, _ = engine.canonical(spelling, value)
        key = f"{origin}.args.{spelling}"
        if name in flags:
            raise UsageError(f"{key}: --{name} is set for you at launch. Remove it.")
        if router and cell.role == "router" and name in router.no_retries:
            raise UsageError(f"{key}: the router must not retry, because that hides failures. Remove it.")
        if cell.is_worker and (name in engine.layout_flag_names or (router and name == _ROLE_FLAG)):
            raise UsageError(
                f"{key}: the layout sets --{name}, so that results are labelled with what really ran. "
                "Change tp, ep, pp, dp, dp_attention, prefill or decode in the grid instead."
            )
    for name in variables.intersection(layer.env):
        raise UsageError(f"{origin}.env.{name}: {name} is set for you at launch. Remove it.")


def refuse_layout_in_config(worker: Server) -> None:
    """An engine's `--config` file may repeat the layout, but not change it."""
    if not (worker.engine and worker.files):
        return
    engine = get_engine(worker.engine)
    for flag, value in config_flags(engine, worker.files).items():
        is_layout = flag in engine.layout_flag_names or flag in (engine.context_parallel_flag, _ROLE_FLAG)
        planned = [as_word(worker.flags[flag])] if flag in worker.flags else _LEAVE_THE_LAYOUT
        if is_layout and as_word(value) not in planned:
            raise UsageError(
                f"--config {worker.flags['config']} sets {flag} to {as_word(value)}, which is not the "
                "layout that would label its results. Remove it there, and set the layout in the grid."
            )


def _set_at_launch(cell: Cell) -> tuple[frozenset[str], frozenset[str]]:
    engine, router = get_engine(cell.engine.name), cell.router
    if router is None:
        return engine.runner_flags, frozenset()
    if cell.role == "router":
        return router.runner_flags, frozenset(router.launch(_ANYWHERE, [], _ANYWHERE).env)
    if cell.role == "discovery":
        return frozenset(router.launch_discovery(_ANYWHERE).flags), frozenset()
    flags, env = engine.transfer_settings(cell.role, _ANYWHERE, _ANYWHERE)
    routed = router.launch_worker(engine, _ANYWHERE, _ANYWHERE)
    return engine.runner_flags.union(flags), frozenset(env | routed.env)
