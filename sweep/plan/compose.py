"""Has Hydra combine the config files with the command line's overrides, and returns plain data."""

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from sweep.errors import UsageError, suggest
from sweep.paths import BUNDLED_CONF
from sweep.plan.formula import Typed
from sweep.plan.source import GROUPS, MULTIPLE, Loader, RecipeSource, read_axis
from sweep.redact import hide_argv

_AS_TYPED = re.compile(
    r"(server|arms|weights|cluster\.aliases)\..+|url|tokenizer|results_dir|served_model|api_key"
    r"|load\.file|workload\.[^.]+\.file|eval\.[^.]+\.data|cluster\.address|runtime\.options(\[\])?"
    r"|(load|grid\.[^.]+\.load|workload\.[^.]+)\.(body|headers)(\..+)?"
    r"|grid\.[^.]+\.(prefill|decode)\.(args|env)\..+"
)
"""Keys whose values bypass Hydra, because its grammar rejects or alters JSON, `0,1`, `1_0` and accents."""

_AS_YAML = re.compile(r"concurrency|request_rate|isl|osl|only\.\w+|limits\..+")
"""Keys whose values are read as YAML, because Hydra takes seconds to parse a long list."""

_AXIS = re.compile(r"(only\.)?axes\.(image|replicas|(args|env|prefill|decode)\..+)")

_OPEN_ENDED = re.compile(
    r"((?:server|axes|(?:axes|grid\.[^.]+)\.(?:prefill|decode)|arms\.[^.]+)\.(?:args|env)"
    r"|weights|limits|only|cluster\.aliases|load\.headers)\.(.+)"
)
"""Keys that end in a name which the user chooses. That name may have dots in it."""

_NAMED = re.compile(r"(grid|recipe|rules)\.([^.=]+)\.")
"""Keys under which a new name needs a `+`, so that a misspelt name is not taken for a new one."""

_WORDS = {"null": None, "true": True, "false": False}


@dataclass(frozen=True)
class Library:
    """The config files that can be chosen: the bundled ones and the user's."""

    user_dir: Path | None = None

    def __post_init__(self) -> None:
        if self.user_dir is None or self.user_dir.resolve() == BUNDLED_CONF.resolve():
            return
        if not self.user_dir.is_dir():
            raise UsageError(f"--config-dir {self.user_dir} is not a directory.")
        for bundled in BUNDLED_CONF.rglob("*.yaml"):
            if (own := self.user_dir / bundled.relative_to(BUNDLED_CONF)).exists():
                raise UsageError(f"{own} would be hidden by a bundled file of that name. Rename yours.")

    @property
    def dirs(self) -> list[Path]:
        return [BUNDLED_CONF, *([self.user_dir.resolve()] if self.user_dir else [])]

    def options(self, group: str) -> list[str]:
        return sorted({path.stem for folder in self.dirs for path in (folder / group).glob("[!_.]*.yaml")})

    def compose(self, overrides: Sequence[str]) -> dict[str, Any]:
        for_hydra, direct = _sort_overrides(overrides)
        config = self._ask_hydra(for_hydra)
        if named := [match for override in overrides if (match := _NAMED.match(override))]:
            before = self._ask_hydra(
                [o for o in for_hydra if f"+{o[2:]}" in overrides or not _NAMED.match(o[2:])]
            )
            for section, name in (match.groups() for match in named):
                if name not in before[section]:
                    raise UsageError(f"There is no {section}.{name}. {suggest(name, before[section])}")
        for path, value in direct:
            if path[0] == "arms" and len(path) == 2 and value is None:
                _drop_arm(config["arms"], path[1])
            else:
                _put(config, path, value)
        for group in MULTIPLE:
            if isinstance(config.get(group), dict):
                self._settle_options(group, config[group], overrides)
        return config

    def _settle_options(self, group: str, options: dict[str, Any], overrides: Sequence[str]) -> None:
        """Deals with the options that no file was loaded for.

        An experiment may define an option in place, and that option gets its name here. It may also change an
        option that the command line then does not choose, and that option is dropped.
        """
        keys = [override.lstrip("+").partition("=")[0] for override in overrides]
        for name, option in list(options.items()):
            if not isinstance(option, dict) or "name" in option:
                continue
            has_file = name in self.options(group)
            if any(key.startswith(f"{group}.{name}.") for key in keys) and "checkpoint" not in option:
                unchosen = f"{group}.{name} has settings but is not chosen. To use it, add {group}={name}."
                raise UsageError(unchosen if has_file else self._no_such_option(f"{group}/{name}"))
            if has_file or group in keys:
                del options[name]
            else:
                option["name"] = name

    def _ask_hydra(self, overrides: list[str]) -> dict[str, Any]:
        Plugins.instance().register(RecipeSource)
        search_path = create_config_search_path(None)
        for folder in self.dirs:
            search_path.prepend("sweep", f"recipe://{folder}", SearchPathQuery(provider="schema"))
        try:
            with warnings.catch_warnings(action="ignore"):
                config = ConfigLoaderImpl(search_path).load_configuration("config", overrides, RunMode.RUN)
            with open_dict(config):
                del config["hydra"]
            return OmegaConf.to_container(config, resolve=True)  # type: ignore[return-value]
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
        return f"There is no {kind} '{name}' (no file {missing}.yaml). {suggest(name, self.options(group))}"


def _sort_overrides(overrides: Iterable[str]) -> tuple[list[str], list[tuple[list[str], Any]]]:
    """Separates the overrides that go to Hydra from those that are put into its result afterwards."""
    pairs = [(override, *override.lstrip("+").partition("=")) for override in overrides]
    measures_endpoint = any(key == "url" for _, key, _, _ in pairs)
    for_hydra, direct = [], []
    for override, key, equals, value in pairs:
        if key == "model" and measures_endpoint:
            key = "served_model"
        if not equals or key.startswith("~"):
            for_hydra.append(override)
        elif _AS_TYPED.fullmatch(key):
            direct.append((_path(key.removesuffix("[]")), _as_typed(key, value)))
        elif _AXIS.fullmatch(key):
            direct.append((_path(key), _as_axis(key, value)))
        elif _AS_YAML.fullmatch(key):
            direct.append((_path(key), _as_yaml(key, value)))
        elif key == "exp":
            for_hydra.append(f"+exp={value}")
        elif key in GROUPS:
            if "," in value and not value.startswith("["):
                raise UsageError(f"Write a list as {key}=[{value}].")
            for_hydra.append(f"{key}={'[]' if value == 'null' else value}")
        else:  # the schema refuses unknown keys, with a better message than Hydra's
            for_hydra.append(f"++{key}={value}")
    return for_hydra, direct


def _path(key: str) -> list[str]:
    open_ended = _OPEN_ENDED.fullmatch(key)
    return [*open_ended[1].split("."), open_ended[2]] if open_ended else key.split(".")


def _as_typed(key: str, value: str) -> Any:
    if key.endswith("[]"):
        return [Typed(word) for word in value.split(",")]
    if re.fullmatch(r"arms\.[^.]+", key) and value in ("", "{}"):
        return {}
    if ".env." in key and value != "null":
        return Typed(value)
    return _WORDS.get(value.lower(), Typed(value)) if ".args." in key or value == "null" else Typed(value)


def _as_yaml(key: str, value: str) -> Any:
    try:
        return yaml.load(value, Loader)
    except yaml.YAMLError:
        raise UsageError(f"Cannot read the override {key}={value}. Write {key}=1 or {key}=[1,8].") from None


def _as_axis(key: str, value: str) -> Any:
    if "," in value and not value.startswith(("[", "{", '"', "'")):
        raise UsageError(f"Write a list as {hide_argv([f'{key}=[{value}]'])[0]}.")
    try:
        return read_axis(value)
    except yaml.YAMLError:
        raise UsageError(f"Cannot read the values of {key}. Write them as {key}=[A,B].") from None


def _put(config: dict[str, Any], path: list[str], value: Any) -> None:
    for key in path[:-1]:
        if not isinstance(config.get(key), dict):
            config[key] = {}
        config = config[key]
    if value != {} or not config.get(path[-1]):
        config[path[-1]] = value


def _drop_arm(arms: dict[str, Any], name: str) -> None:
    if name not in arms:
        raise UsageError(f"There is no arms.{name}. {suggest(name, arms)}")
    del arms[name]


def _explain(error: BaseException) -> str:
    """Says what Hydra could not do, and leaves out the lines about its internals."""
    text = str(error) or str(error.__cause__)
    if key := re.search(r"Interpolation key '(.+?)' not found", text):
        return f"${{{key[1]}}} names no config key. For an environment variable, write ${{oc.env:{key[1]}}}."
    if variable := re.search(r"Environment variable '(.+?)' not found", text):
        return f"The config uses the environment variable {variable[1]}, which is not set."
    details = " ".join(re.sub(r"(object|reference)_type=.*", "", text).split())
    return f"The config files and the overrides cannot be combined. {details}"
