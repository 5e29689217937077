"""Reads the config's YAML files, and hands them to Hydra."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweep.errors import UsageError
from sweep.plan.formula import VARIABLES

MULTIPLE = ("model", "hardware", "engine", "workload", "eval")
"""The groups in which several options can be chosen at once. Each option is kept under its own name."""

GROUPS = (*MULTIPLE, "router", "runtime", "cluster")

_TAG = "tag:yaml.org,2002:"
_MAPPINGS = ("grid", "recipe", "arms", "rules", "server", "load", "only", "limits", "verdict", "timeouts")
_AS_WRITTEN = ("args", "env")
_POINT_INTERPOLATION = re.compile(r"\$\{(" + "|".join(VARIABLES) + r")\}")
_MAX_YAML_NODES = 1_000_000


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
    Loader.add_implicit_resolver(_TAG + _tag, re.compile(f"(?:{_pattern})$"), None)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        loader = Loader(path.read_text(encoding="utf-8-sig"))
        root = loader.get_single_node()
        if root is None:
            return {}
        _inspect(root)
        content = loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line}: broken YAML: {error.problem}.") from None
    except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold keys and values.")
    return content


def _inspect(root: yaml.Node) -> None:
    """Refuses repeated keys, and keeps flag and environment values as written (`1.10` is not 1.1)."""
    pending = [root]
    for _ in range(_MAX_YAML_NODES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if str(key.value) in seen:
                    problem = f"'{key.value}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(str(key.value))
                key.tag = key.tag if key.value == "<<" else _TAG + "str"
                if key.value in _AS_WRITTEN and isinstance(value, yaml.MappingNode):
                    _keep_as_written(item for _, item in value.value)
                if key.value == "axes":
                    _keep_as_written(_axis_values(value))
                pending.append(value)
    raise yaml.MarkedYAMLError(problem=f"it expands to more than {_MAX_YAML_NODES:,} values")


def read_axis(text: str) -> Any:
    """Reads an axis's values from the command line, as they would be read from a file."""
    loader = Loader(text)
    root = loader.get_single_node()
    if root is None:
        return []
    _keep_as_written(root.value if isinstance(root, yaml.SequenceNode) else [root])
    return loader.construct_document(root)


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
        if isinstance(node, yaml.ScalarNode) and node.tag not in (_TAG + "null", _TAG + "bool"):
            node.tag = _TAG + "str"
            if variable := _POINT_INTERPOLATION.search(node.value):
                problem = f"to compute a value from the point, write $({variable[1]}), not {variable[0]}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


class RecipeSource(FileConfigSource):
    """Puts each file's content at the right place in the config, so that none needs a `# @package` line."""

    @staticmethod
    def scheme() -> str:
        return "recipe"

    def load_config(self, config_path: str) -> ConfigResult:
        group, _, name = config_path.removesuffix(".yaml").partition("/")
        path = Path(self.path, self._normalize_file_name(config_path))
        content = read_yaml(path)
        if isinstance(content.get("defaults"), str):
            content["defaults"] = [content["defaults"]]
        package = None
        if group == "exp":
            for key in _MAPPINGS:
                if not isinstance(content.get(key) or {}, dict):
                    raise UsageError(f"{path}: {key} should hold names and values, not a list.")
            package, content = "_global_", _as_experiment(name, content)
        elif group in MULTIPLE:
            package, content = f"{group}.{_option_key(name)}", _as_option(name, content)
        try:
            config = OmegaConf.create(content)
        except OmegaConfBaseException as error:
            raise UsageError(f"{path}: {error.full_key}: {str(error).splitlines()[0]}") from None
        return ConfigResult(self.provider, f"recipe://{self.path}", config, {"package": package})


def _option_key(name: str) -> str:
    return re.sub(r"[./]", "_", name)  # Hydra would read a dot as a nested key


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
