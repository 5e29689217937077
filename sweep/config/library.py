"""Reads the config's YAML files, and hands them to Hydra."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweep.config.formula import VARIABLES
from sweep.core.errors import UsageError
from sweep.core.files import BUNDLED_CONF, USERS_ENCODING

MULTIPLE = ("model", "hardware", "engine", "workload", "eval")
"""The groups in which several options can be chosen at once. Each option is kept under its own name."""

GROUPS = (*MULTIPLE, "router", "runtime", "cluster")

TAG = "tag:yaml.org,2002:"
_MAPPINGS = ("grid", "recipe", "arms", "rules", "server", "load", "only", "limits", "verdict", "timeouts")
_SUFFIX = ".[yY][aA][mM][lL]"
_AS_WRITTEN = ("args", "env")
_CALL = re.compile(r"(range|choice|interval|\$)\(")
_POINT_INTERPOLATION = re.compile(r"\$\{(" + "|".join(VARIABLES) + r")\}")

MAX_YAML_BYTES = 2**24
MAX_DEPTH = 50
MAX_CONFIG_CHARACTERS = 2**21


@dataclass(frozen=True)
class Limits:
    """On what a file holds, once each alias counts as what it stands for."""

    values: int
    characters: int


_ANY_FILE = Limits(1_000_000, MAX_YAML_BYTES)
_CONFIG_FILE = Limits(100_000, MAX_CONFIG_CHARACTERS)  # Hydra is slow, and each server copies its recipe


class Loader(yaml.CSafeLoader):
    """Reads values as JSON would, so that `off`, `12:30`, `010` and `2026-01-01` stay text."""

    yaml_implicit_resolvers = {}  # noqa: RUF012 - PyYAML fills it


for _tag, _pattern in {
    "null": r"~|null|",
    "bool": r"[tT]rue|TRUE|[fF]alse|FALSE",
    "int": r"-?(0|[1-9]\d*)",
    "float": r"-?\d+\.\d*([eE][-+]?\d+)?|-?\d+[eE]-\d+",
    "merge": r"<<",
}.items():
    Loader.add_implicit_resolver(TAG + _tag, re.compile(f"(?:{_pattern})$"), None)


def read_yaml(path: Path, limits: Limits = _ANY_FILE) -> dict[str, Any]:
    try:
        with path.open(encoding=USERS_ENCODING) as file:
            text = file.read(MAX_YAML_BYTES + 1)
        if len(text) > MAX_YAML_BYTES:
            raise UsageError(f"{path} holds more than {MAX_YAML_BYTES >> 20} MiB, which is the limit.")
        if excess := _excess(text, limits):
            raise UsageError(f"{path} {excess}, which is the limit.")
        root = Loader(text).get_single_node()
        content = {} if root is None else content_of(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line}: broken YAML: {error.problem}.") from None
    except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold keys and values.")
    return content


def _excess(text: str, limits: Limits) -> str | None:
    """Measures the document before it is built, which takes the memory and can overflow the C stack."""
    values = characters = deepest = 0
    anchors: dict[str | None, tuple[int, int, int]] = {}  # each one's values, characters and height
    opened: list[tuple[str | None, int, int, int]] = []  # each collection's anchor, and the counts before it
    for event in yaml.parse(text, Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = (0, 0, MAX_DEPTH)  # an alias inside its own anchor has no end
            opened.append((event.anchor, values, characters, deepest))
            values, deepest = values + 1, len(opened)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before, deepest_before = opened.pop()
            anchors[anchor] = (values - values_before, characters - characters_before, deepest - len(opened))
            deepest = max(deepest, deepest_before)
        elif isinstance(event, yaml.NodeEvent):
            if isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = (1, len(event.value), 0)
            own_values, own_characters, height = anchors.get(event.anchor, (0, 0, 0))
            values, characters = values + own_values, characters + own_characters
            deepest = max(deepest, len(opened) + height)
        if values > limits.values:
            return f"expands to more than {limits.values:,} values"
        if characters > limits.characters:
            return f"expands to more than {limits.characters >> 20} MiB of text"
        if deepest > MAX_DEPTH:
            return f"is nested more than {MAX_DEPTH} deep"
    return None


def content_of(root: yaml.Node) -> Any:
    """Refuses repeated keys, and keeps flag and environment values as written (`1.10` is not 1.1)."""
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.CollectionNode):
            _rejoin_calls(node)
            nodes += node.value if isinstance(node, yaml.SequenceNode) else _values_of(node)
    for node in nodes:
        if isinstance(node, yaml.MappingNode):
            _inspect(node)
    try:
        return Loader("").construct_document(root)
    except ValueError:
        raise yaml.MarkedYAMLError(problem="a number is too long, or does not suit its tag") from None


def _rejoin_calls(node: yaml.CollectionNode) -> None:
    """Within brackets or braces, YAML cuts `range(1,4)` and `$(min(isl, osl))` at their commas."""
    is_mapping, kept = isinstance(node, yaml.MappingNode), []
    call: yaml.Node | None = None
    for item in node.value if node.flow_style else ():
        first, last = item if is_mapping else (item, item)
        if call and isinstance(first, yaml.ScalarNode) and (last is first or last.value == ""):
            call.value += f",{first.value}"
        else:
            kept.append(item)
            is_call = isinstance(last, yaml.ScalarNode) and not last.style and _CALL.match(last.value)
            call = last if is_call else None
        if call and call.value.count("(") <= call.value.count(")"):
            call = None
    node.value = kept or node.value


def _inspect(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, value in mapping.value:
        if str(key.value) in seen:
            raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
        seen.add(str(key.value))
        key.tag = key.tag if key.value == "<<" else TAG + "str"
        if key.value in _AS_WRITTEN:
            _keep_as_written(_values_of(value))
        if key.value == "ref":  # a tag or a hash may look like a number
            _keep_as_written(value.value if isinstance(value, yaml.SequenceNode) else [value])
        if key.value == "axes":
            _keep_as_written(_axis_values(value))


def _axis_values(axes: yaml.Node) -> Iterator[yaml.Node]:
    for key, section in axes.value if isinstance(axes, yaml.MappingNode) else ():
        if key.value in ("prefill", "decode"):
            yield from _axis_values(section)
        for axis in _values_of(section):
            yield from axis.value if isinstance(axis, yaml.SequenceNode) else ()


def _values_of(node: yaml.Node) -> list[yaml.Node]:
    return [value for _, value in node.value] if isinstance(node, yaml.MappingNode) else []


def _keep_as_written(values: Iterable[yaml.Node]) -> None:
    for node in values:
        if isinstance(node, yaml.ScalarNode) and node.tag not in (TAG + "null", TAG + "bool"):
            node.tag = TAG + "str"
            if variable := _POINT_INTERPOLATION.search(node.value):
                problem = f"to compute a value from the point, write $({variable[1]}), not {variable[0]}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def spelt(name: str, known: Collection[str]) -> str:
    """The name as it is known, if only the case of its letters differs."""
    return name if name in known else next((each for each in known if each.lower() == name.lower()), name)


@dataclass(frozen=True)
class ConfigFiles:
    """The config files that can be chosen: the bundled ones and the user's."""

    user_dir: Path | None = None

    def __post_init__(self) -> None:
        if self.user_dir is None or self.user_dir.resolve() == BUNDLED_CONF.resolve():
            return
        if not self.user_dir.is_dir():
            raise UsageError(f"--config-dir {self.user_dir} is not a directory.")
        for bundled in BUNDLED_CONF.rglob("*.yaml"):
            folder = self.user_dir / bundled.parent.relative_to(BUNDLED_CONF)
            for own in folder.glob(bundled.stem + _SUFFIX):
                raise UsageError(f"{own} would be hidden by a bundled file of that name. Rename yours.")

    @property
    def dirs(self) -> list[Path]:
        return [BUNDLED_CONF, *([self.user_dir.resolve()] if self.user_dir else [])]

    def options(self, group: str) -> list[str]:
        return sorted(name for name in self._files_of(group) if not name.startswith(("_", ".")))

    def find(self, config_path: str) -> Path | None:
        """`config_path` is a group and a name, as in `hardware/b200`."""
        group, _, name = re.sub(r"(?i)\.yaml$", "", config_path).rpartition("/")
        files = self._files_of(group)
        return files.get(spelt(name, files))

    def _files_of(self, group: str) -> dict[str, Path]:
        found = (path for folder in self.dirs for path in (folder / group).glob("*" + _SUFFIX))
        return {path.stem: path for path in sorted(found) if path.is_file()}


class RecipeSource(ConfigSource):
    """Puts each file's content at the right place in the config, so that none needs a `# @package` line."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self._files = ConfigFiles(Path(self.path) if self.path else None)

    @staticmethod
    def scheme() -> str:
        return "recipe"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return any((folder / config_path).is_dir() for folder in self._files.dirs)

    def is_config(self, config_path: str) -> bool:
        return self._files.find(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return [] if results_filter == ObjectType.GROUP else self._files.options(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._files.find(config_path)
        assert path, "Hydra loads only what is_config has found"
        group, _, inner = config_path.partition("/")
        name, content = str(Path(inner).parent / path.stem), read_yaml(path, _CONFIG_FILE)
        if isinstance(content.get("defaults"), str):
            content["defaults"] = [content["defaults"]]
        package = None
        if group == "exp":
            for key in _MAPPINGS:
                if not isinstance(content.get(key) or {}, dict):
                    raise UsageError(f"{path}: {key} should hold names and values, not a list.")
            package, content = "_global_", _as_experiment(name, content)
        elif group in MULTIPLE:
            key = re.sub(r"[./]", "_", name)  # Hydra would read a dot as a nested key
            package, content = f"{group}.{key}", _as_option(name, content)
        try:
            config = OmegaConf.create(content)
        except OmegaConfBaseException as error:
            raise UsageError(f"{path}: {error.full_key}: {str(error).splitlines()[0]}") from None
        return ConfigResult(self.provider, f"recipe://{self.path}", config, {"package": package})


def _as_option(name: str, content: dict[str, Any]) -> dict[str, Any]:
    """Makes `defaults: [other]` build on that option. Hydra by itself would choose both options."""
    defaults = [
        f"{entry}@_here_" if isinstance(entry, str) and entry != "_self_" and "@" not in entry else entry
        for entry in content.get("defaults") or []
    ]
    return content | {"name": name, "defaults": defaults}


def _as_experiment(name: str, content: dict[str, Any]) -> dict[str, Any]:
    """Makes `hardware: [b200, b300]` in a file choose options, as it does on the command line."""
    choices = {group: content[group] for group in GROUPS if isinstance(content.get(group), str | list)}
    overrides = [{f"override /{group}": option} for group, option in choices.items()]
    defaults = [*(content.get("defaults") or []), *overrides]
    rest = {key: value for key, value in content.items() if key not in choices}
    return {"experiment": name} | rest | {"defaults": defaults}
