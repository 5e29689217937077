"""The files that an engine's flags name, such as its `--config`. Their content is part of the server."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any

from sweep.config.library import read_yaml
from sweep.core.errors import UsageError
from sweep.core.redact import hide_values
from sweep.engines.base import Engine, Flags
from sweep.model.ids import digest
from sweep.model.server import EngineFile, Runtime, Server


def engine_files(engine: Engine, flags: Flags, runtime: Runtime) -> Iterator[EngineFile]:
    """Those that this machine can read. A flag may also hold a built-in's name, or a template itself."""
    for flag in engine.file_flags:
        if isinstance(value := flags.get(flag), str):
            path = _outside_the_container(value, runtime)
            with suppress(OSError, ValueError):
                if path.is_file():
                    changed_at = path.stat().st_ctime
                    yield EngineFile(flag, str(path), _digest(path, flag == "config", changed_at), changed_at)


def scripts_of(server: Server) -> list[Path]:
    """The user's own scripts that its command names, and that this machine can read."""
    named = (word for word in server.program if word.endswith((".py", ".sh")))
    return [path for word in named if (path := _outside_the_container(word, server.runtime)).is_file()]


def config_flags(engine: Engine, files: Iterable[EngineFile]) -> dict[str, Any]:
    """The flags that the `--config` among these files sets. Those of the command override them."""
    found = [_settings_in(Path(file.path), file.changed_at) or {} for file in files if file.flag == "config"]
    return dict(engine.canonical(key, value) for settings in found for key, value in settings.items())


@lru_cache(maxsize=64)
def _settings_in(path: Path, changed_at: float) -> dict[str, Any] | None:
    """None if it is not YAML that we can read. The engine is the judge of that."""
    with suppress(UsageError):
        return read_yaml(path)
    return None


def _outside_the_container(path: str, runtime: Runtime) -> Path:
    mounts = {PurePath(mount.split(":")[1]): mount.split(":")[0] for mount in runtime.mounts}
    for inside in sorted(mounts, reverse=True):  # the deepest first
        if PurePath(path).is_relative_to(inside):
            return Path(mounts[inside], PurePath(path).relative_to(inside))
    return Path(path).absolute()


@lru_cache(maxsize=64)  # most servers of a plan name the same file
def _digest(path: Path, is_config: bool, changed_at: float) -> str:
    """A config counts by its settings, so that a new comment or a new secret reruns nothing."""
    settings = _settings_in(path, changed_at) if is_config else None
    if settings is None:
        return digest(path.read_bytes().hex())
    return digest(str(sorted(hide_values(settings).items())))
