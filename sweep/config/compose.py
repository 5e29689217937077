"""Has Hydra combine the chosen config files, and lays the command line's values over the result."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweep.config.formula import Typed, map_values
from sweep.config.kinds import TARGET
from sweep.config.library import (
    GROUPS,
    MAX_CONFIG_CHARACTERS,
    MULTIPLE,
    ConfigFiles,
    RecipeSource,
    read_yaml,
    spelt,
)
from sweep.config.overrides import Override, read_overrides
from sweep.config.run import Config, validate
from sweep.core.errors import UsageError, suggest
from sweep.core.files import BUNDLED_CONF
from sweep.core.redact import hide_argv

_NAMED = ("grid", "recipe", "rules")
"""Sections in which a new name needs a `+`, so that a misspelt name is not taken for a new one."""

_REFERENCE = re.compile(r"(?<!\\)\$\{(\.*)([\w.-]+)\}")
_Path = tuple[Any, ...]


@dataclass(frozen=True)
class Library(ConfigFiles):
    """Composes a config from the files that can be chosen."""

    def compose(self, words: Sequence[str]) -> dict[str, Any]:
        choices, overrides = read_overrides(words)
        config = self._ask_hydra(choices)
        _require_known_names(config, overrides)
        for override in overrides:
            _apply(config, override)
        _interpolate(config)
        for group in MULTIPLE:
            if isinstance(config.get(group), dict):
                is_chosen = any(choice.startswith(f"{group}=") for choice in choices)
                self._settle_options(group, config[group], overrides, is_chosen)
        self._respell_options(config)
        return config

    def every_option(self, *groups: str) -> Config:
        """A config in which all options of these groups are chosen."""
        return validate(
            self.compose([f"{group}=[{','.join(self.options(group))}]" for group in groups]), self
        )

    def _settle_options(
        self, group: str, options: dict[str, Any], overrides: Sequence[Override], is_chosen: bool
    ) -> None:
        """Deals with the options that no file was loaded for.

        An experiment may define an option in place, and that option gets its name here. It may also change an
        option that the command line then does not choose, and that option is dropped.
        """
        for name, option in list(options.items()):
            if not isinstance(option, dict) or "name" in option:
                continue
            has_file = name in self.options(group)
            if any(each.path == (group, name, TARGET) for each in overrides):
                option["name"] = name
                continue
            if any(each.path[:2] == (group, name) for each in overrides) and "checkpoint" not in option:
                unchosen = f"{group}.{name} has settings but is not chosen. To use it, add {group}={name}."
                raise UsageError(unchosen if has_file else self._no_such_option(f"{group}/{name}"))
            if has_file or is_chosen:
                del options[name]
            else:
                option["name"] = name

    def _respell_options(self, config: dict[str, Any]) -> None:
        """Wherever else a config names an option, the case of its letters does not matter either."""
        names = {group: [*_mapping(config.get(group)), *self.options(group)] for group in MULTIPLE}
        names |= {"router": self.options("router")}
        names |= {"row": list(_mapping(config.get("grid"))), "arm": list(_mapping(config.get("arms")))}
        conditions = [block for path, block in _walk(config) if path[-1:] in (("when",), ("unless",))]
        for block in map(_mapping, [*conditions, *_mapping(config.get("arms")).values()]):
            for key in names.keys() & block.keys():
                if isinstance(given := block[key], list):
                    block[key] = [spelt(str(name), names[key]) for name in given]
                elif isinstance(given, str):
                    block[key] = spelt(given, names[key])
        if prices := _mapping(config.get("gpu_hour_price")):
            config["gpu_hour_price"] = {spelt(name, names["hardware"]): prices[name] for name in prices}

    def _ask_hydra(self, choices: list[str]) -> dict[str, Any]:
        try:
            with _hydra_over(self), warnings.catch_warnings(action="ignore"):
                config = hydra.compose("config", choices)
            return OmegaConf.to_container(config)  # type: ignore[return-value]
        except MissingConfigException as error:
            raise UsageError(self._no_such_option(error.missing_cfg_file or "")) from None
        except OverrideParseException as error:
            shown = hide_argv([error.override])[0]
            raise UsageError(f"Cannot read the override {shown}. Write key=value or key=[a,b].") from None
        except RecursionError:
            raise UsageError("A config file includes itself. Follow each `defaults` to find it.") from None
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise UsageError(_explain(error)) from None

    def _no_such_option(self, missing: str) -> str:
        group, _, name = missing.partition("/")
        if misnamed := [path for folder in self.dirs if (path := folder / f"{missing}.yml").exists()]:
            return f"Rename {misnamed[0]} to end in .yaml."
        kind = "experiment" if group == "exp" else group
        hint = suggest(name.lower(), self.options(group))
        return f"There is no {kind} '{name}' (no file {missing}.yaml). {hint}"


class _SearchPath(SearchPathPlugin):
    """Hydra makes its plugins with no arguments, so the class holds the files that are being composed."""

    files: ConfigFiles | None = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.files:
            search_path.append("sweep", f"{RecipeSource.scheme()}://{self.files.user_dir or ''}")


@contextmanager
def _hydra_over(files: ConfigFiles) -> Iterator[None]:
    """Hydra's state is global, and the program that calls `make_plan` may be a Hydra application itself."""
    Plugins.instance().register(RecipeSource)
    Plugins.instance().register(_SearchPath)
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    _SearchPath.files = files
    try:
        # Plain `initialize` would inspect the whole stack, to find a folder that we do not use.
        hydra.initialize_config_module("hydra.conf", job_name="sweep", version_base=None)
        yield
    finally:
        GlobalHydra.instance().hydra, _SearchPath.files = callers, None


def _require_known_names(config: dict[str, Any], overrides: Sequence[Override]) -> None:
    for section in _NAMED:
        own = [each for each in overrides if each.path[0] == section]
        known = [*_mapping(config.get(section))]
        for each in own:
            known += _mapping(each.value) if len(each.path) == 1 else []
            known += each.path[1:2] if each.adds or len(each.path) == 2 else []
        for name in (each.path[1] for each in own if len(each.path) > 2):
            if spelt(name, known) not in known:
                raise UsageError(f"There is no {section}.{name}. {suggest(name, known)}")


def _apply(config: dict[str, Any], override: Override) -> None:
    *parents, name = path = list(override.path)
    if len(path) > 1 and (path[0] in GROUPS or (path[0] in _NAMED and not override.adds)):
        path[1] = spelt(path[1], _mapping(config.get(path[0])))
        *parents, name = path
    block = config
    for key in parents:
        if not isinstance(block.get(key), dict):
            block[key] = {}
        block = block[key]
    if not (override.removes or (parents == ["arms"] and override.value is None)):
        _merge(block, {name: override.value})
    elif name in block:
        del block[name]
    else:
        raise UsageError(f"There is no {'.'.join(path)}. {suggest(name, block)}")


def _merge(block: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(block.get(key), dict):
            _merge(block[key], value)
        else:
            block[key] = value


def _interpolate(config: dict[str, Any]) -> None:
    """Resolves each `${...}`, except in text that was typed."""
    values = dict(_walk(config))
    pending = [path for path, value in values.items() if type(value) is str and "${" in value]
    if not pending:
        return
    try:
        if _resolved_size(values, (), {}) > MAX_CONFIG_CHARACTERS * 2:
            raise UsageError("The config's ${...} values expand to more than 4 MiB, which is the limit.")
        resolved: Any = OmegaConf.to_container(OmegaConf.create(map_values(config, _escaped)), resolve=True)
    except RecursionError:
        raise UsageError("The config's ${...} values refer to one another too deeply.") from None
    except OmegaConfBaseException as error:
        raise UsageError(_explain(error)) from None
    resolved = dict(_walk(resolved))
    for path in pending:
        values[path[:-1]][path[-1]] = resolved[path]


def _resolved_size(values: dict[_Path, Any], path: _Path, sizes: dict[_Path, int]) -> int:
    if path not in sizes:
        sizes[path], value = 0, values.get(path)  # OmegaConf reports a value that refers to itself
        parts = [(*path, key) for key, _ in _items(value)]
        for dots, key in _REFERENCE.findall(value) if type(value) is str else ():
            parts.append((*path[: -len(dots)], *key.split(".")))
        own = len(value) if isinstance(value, str) else 0
        sizes[path] = 1 + own + sum(_resolved_size(values, part, sizes) for part in parts)
    return sizes[path]


def _escaped(value: Any) -> Any:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value)) if isinstance(value, Typed) else value


def _walk(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    yield path, value
    for key, item in _items(value):
        yield from _walk(item, (*path, key))


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    return enumerate(value) if isinstance(value, list) else _mapping(value).items()


def _mapping(value: Any) -> dict[str, Any]:
    """The config is not validated yet, so any value may be of the wrong type."""
    return value if isinstance(value, dict) else {}


def _explain(error: BaseException) -> str:
    """Says what Hydra could not do, and leaves out the lines about its internals."""
    text = str(error) or str(error.__cause__)
    if key := re.search(r"Interpolation key '(.+?)' not found", text):
        return f"${{{key[1]}}} names no config key. For an environment variable, write ${{oc.env:{key[1]}}}."
    if variable := re.search(r"Environment variable '(.+?)' not found", text):
        return f"The config uses the environment variable {variable[1]}, which is not set."
    details = " ".join(re.sub(r"(object|reference)_type=.*", "", text).split())
    return f"The config files and the overrides cannot be combined. {details}"


@dataclass(frozen=True)
class Written:
    """Each dotted key with its value. Bundled files are left out, as they are made to be overridden."""

    typed: dict[str, Any] = field(default_factory=dict)
    in_file: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def find(cls, overrides: Sequence[str], library: Library, experiment: str | None) -> "Written":
        pairs = (override.lstrip("+").partition("=") for override in overrides)
        typed = {key.removesuffix("[]"): value for key, _, value in pairs}
        path = library.find(f"exp/{experiment}")
        if path is None or path.resolve().is_relative_to(BUNDLED_CONF.resolve()):
            return cls(typed)
        return cls(typed, dict(leaves(read_yaml(path))))

    def is_typed(self, key: str) -> bool:
        return _overlaps(key, self.typed)

    def __contains__(self, key: str) -> bool:
        return self.is_typed(key) or _overlaps(key, self.in_file)


def leaves(block: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in block.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{name}.")
        elif value != {}:
            yield f"{prefix}{name}", value


def _overlaps(key: str, written: Mapping[str, Any]) -> bool:
    """Whether the key was written, or a part of it, or a whole mapping that may hold it."""
    return any(
        f"{other}.".startswith(f"{key}.") or (key.startswith(f"{other}.") and str(value).startswith("{"))
        for other, value in written.items()
    )
