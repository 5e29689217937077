"""A user's own Python files, which travel as text to processes that may be unable to read them.

Pickle sends a class by its name. So every process that we start first loads the `loaded_files()` of its
parent, and can then be sent any object whose class is in one of them.
"""

import hashlib
import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from traceback import format_exception_only, walk_tb
from types import ModuleType

from sweep.core.errors import UsageError

_loaded: dict[str, "UserFile"] = {}  # by the name in `sys.modules`


@dataclass(frozen=True)
class UserFile:
    module: str  # as `_target_` spells it
    path: Path
    config_dir: Path | None  # in which it was looked for
    source: str = field(repr=False)

    def load(self) -> ModuleType:
        """Runs the file, once. Its module's name is its own, so that it cannot take another's place."""
        name = f"_sweep_user_{_hashed(repr(self) + self.source)}"
        if name not in _loaded:
            module = sys.modules[name] = ModuleType(name)
            module.__file__ = path = str(self.path)
            linecache.cache[path] = (len(self.source), None, self.source.splitlines(keepends=True), path)
            try:
                exec(compile(self.source, path, "exec", dont_inherit=True), vars(module))
            except (Exception, SystemExit) as error:
                del sys.modules[name]
                raise UsageError(self.explain(error)) from None
            _loaded[name] = self
        return sys.modules[name]

    def explain(self, error: BaseException) -> str:
        """Names the last line of this file that the error passed through."""
        path = str(self.path)
        lines = [line for frame, line in walk_tb(error.__traceback__) if frame.f_code.co_filename == path]
        if isinstance(error, SyntaxError) and error.filename == path:
            lines.append(error.lineno or 1)
        place = f"{path}, line {lines[-1]}" if lines else path
        message = f"{place}: {format_exception_only(error)[-1].strip().rstrip('.')}."
        if isinstance(error, ModuleNotFoundError):
            message += " This file is sent to the nodes alone, so whatever it imports must be installed."
        return message


@contextmanager
def naming_the_line() -> Iterator[None]:
    """Turns an exception from a user's file into a UsageError. Our own bugs stay as they are."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        modules = [frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__)]
        files = [_loaded[name] for name in modules if name in _loaded]
        if not files:
            raise
        raise UsageError(files[-1].explain(error)) from None


def loaded_files() -> list[UserFile]:
    return list(_loaded.values())


def file_of(kind: type) -> UserFile | None:
    """None for a class of our own."""
    return _loaded.get(kind.__module__)


def code_id(kind: type) -> str | None:
    """What a user's class adds to an id: its name, and the content of its file wherever that lies."""
    file = file_of(kind)
    return f"{kind.__name__}:{_hashed(file.source)}" if file else None


def choice_of(kind: type, group: str, name: str) -> list[str]:
    """The words of a command that choose a user's class, with none of its YAML file's settings."""
    file = _loaded[kind.__module__]
    folder = ["--config-dir", str(file.config_dir)] if file.config_dir else []
    return [*folder, f"{group}=null", f"+{group}.{name}._target_={file.module}.{kind.__name__}"]


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]
