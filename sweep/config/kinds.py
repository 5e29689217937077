"""Finds the class that a config names with Hydra's `_target_`, such as a user's own workload or eval.

`_target_: capitals.Capitals` in my_conf/eval/NAME.yaml names a class in my_conf/eval/capitals.py or in
my_conf/capitals.py. Hydra's `instantiate` is not used, as it finds only what is on every process's path.
"""

import filecmp
import inspect
from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.util import decode_source, find_spec
from pathlib import Path
from typing import Any, TypeVar

from sweep.config.library import MAX_CONFIG_CHARACTERS
from sweep.core.errors import UsageError, suggest
from sweep.core.user_code import UserFile

T = TypeVar("T")
TARGET = "_target_"


def kind_of(target: object, base: type[T], group: str, config_dir: Path | None) -> type[T]:
    """The subclass of `base` that `target` names. `group` is its folder in the config, such as `eval`."""
    try:
        return _class_named(str(target), base, group, config_dir)
    except UsageError as error:
        raise UsageError(f"Cannot use the {group} with {TARGET}: {target}. {error}") from None


def files_in(config: Mapping[str, Any], config_dir: Path | None) -> Iterator[tuple[Path, UserFile]]:
    """The Python files of the user's folder that a valid config names, each after its place in a folder."""
    for group in ("workload", "eval"):
        for option in (config.get(group) or {}).values():
            module = str(option.get(TARGET, "")).rpartition(".")[0]
            if module and (path := _in_folder(module, group, config_dir)):
                yield Path(group, _file_name(module)), _read(module, path, config_dir)


def _class_named(target: str, base: type[T], group: str, config_dir: Path | None) -> type[T]:
    module_name, _, name = target.rpartition(".")
    if target.endswith(".py") or ".py." in target or not (name.isidentifier() and _is_dotted(module_name)):
        raise UsageError("Write FILE.CLASS without the .py, as in capitals.Capitals.")
    path = _find(module_name, group, config_dir)
    is_ours = module_name.startswith("sweep.")
    module = import_module(module_name) if is_ours else _read(module_name, path, config_dir).load()
    classes = {
        each.__name__: each
        for each in vars(module).values()
        if isinstance(each, type) and each.__module__ == module.__name__
    }
    if name not in classes:
        raise UsageError(f"{path} defines no class {name}. {suggest(name, classes)}")
    kind = classes[name]
    if not issubclass(kind, base):
        raise UsageError(f"{name} should be a subclass of {base.__module__}.{base.__name__}.")
    if inspect.isabstract(kind):
        missing = ", ".join(sorted(vars(kind)["__abstractmethods__"]))
        raise UsageError(f"{name} should define {missing}.")
    return kind


def _is_dotted(module: str) -> bool:
    return all(part.replace("-", "_").isidentifier() for part in module.split("."))


def _find(module: str, group: str, config_dir: Path | None) -> Path:
    own, installed = _in_folder(module, group, config_dir), _installed(module)
    if own and installed and not (Path(installed).is_file() and filecmp.cmp(own, installed)):
        raise UsageError(f"{own} has the name of an installed module ({installed}). Rename your file.")
    if own:
        return own
    if installed and installed.endswith(".py"):
        return Path(installed)
    if config_dir is None:
        raise UsageError(f"There is no module {module}. Name the folder of its file with --config-dir.")
    raise UsageError(f"There is no file {_file_name(module)} in {config_dir / group} or in {config_dir}.")


def _in_folder(module: str, group: str, config_dir: Path | None) -> Path | None:
    folders = [config_dir / group, config_dir] if config_dir else []
    paths = (folder.resolve() / _file_name(module) for folder in folders)
    return next((path for path in paths if path.is_file()), None)


def _installed(module: str) -> str | None:
    """Where Python would import it from: a file, or a word such as "built-in"."""
    try:
        spec = find_spec(module)
    except (ImportError, ValueError):
        return None
    return spec.origin if spec else None


def _file_name(module: str) -> str:
    return module.replace(".", "/") + ".py"


def _read(module: str, path: Path, config_dir: Path | None) -> UserFile:
    try:
        if path.stat().st_size > MAX_CONFIG_CHARACTERS:
            raise UsageError(f"{path} holds more than {MAX_CONFIG_CHARACTERS >> 20} MiB, which is the limit.")
        source = decode_source(path.read_bytes())
    except (OSError, UnicodeDecodeError, SyntaxError) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}.") from None
    return UserFile(module, path, config_dir and config_dir.resolve(), source)
