"""What every runtime offers."""

import os
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TypeVar, cast

from filelock import FileLock

from sweep.core.errors import Failure
from sweep.core.status import Status
from sweep.model import Runtime
from sweep.node.actors import with_result
from sweep.node.process import Command, Process
from sweep.runtimes.findings import Problem

_MAX_SILENCE_S = 30
_Result = TypeVar("_Result")


class Unready(Failure):
    """A runtime that cannot be made ready. A run stores it as a failure, and `check` lists it."""

    def __init__(self, what: str, remedy: str) -> None:
        super().__init__(Status.SETUP_FAILED, f"{what} {remedy}")
        self.problem = Problem(what, remedy)
        self.args = (what, remedy)  # so that it can be pickled


@dataclass(frozen=True)
class Launch:
    """A command, in the engine's terms, that is to run inside a runtime."""

    name: str  # unique to this launch
    runtime: Runtime
    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)  # the recipe's
    private_env: Mapping[str, str] = field(default_factory=dict)  # the runner's; it changes no figure
    gpu_ids: Sequence[str] = ()
    cpus: Sequence[int] = ()
    folders: Sequence[str] = ()  # must be visible inside, at the same paths
    scratch: str | None = None  # likewise, but it lasts only for this launch
    listens_at: tuple[str, int] | None = None  # for the stand-in, which does not know every program's flags
    # The part of `private_env` by which a deployment's processes find each other and their weights.
    wiring_env: Mapping[str, str] = field(default_factory=dict)

    @property
    def typed_env(self) -> dict[str, str]:
        """The variables that a person would give a container for the same effect."""
        return {**self.wiring_env, **self.env}


@dataclass(frozen=True)
class Installed(ABC):
    build: str  # a version or a digest: rows of another build do not count as done
    kind: str  # the `runtime` column, such as venv or podman
    # What makes another node, or a resumed run, use the same image. Only a registry's images have one.
    pin: str | None = field(default=None, kw_only=True)
    snapshot: str | None = field(default=None, kw_only=True)  # likewise, for a source checkout
    checked_at: float | None = field(default=None, kw_only=True)  # when a registry gave the image for its tag
    unversioned: tuple[str, ...] = field(default=(), kw_only=True)  # code that `build` does not identify

    @abstractmethod
    def command(self, launch: Launch, environ: Mapping[str, str]) -> Command: ...

    def outside_pid(self, name: str, environ: Mapping[str, str]) -> int | None:
        """The launch's first process, where a daemon starts it and it is no descendant of ours."""
        return None


@dataclass(frozen=True)
class Overlay(Installed):
    """A runtime of any kind, with folders that go first on its PYTHONPATH."""

    under: Installed
    folders: tuple[str, ...]

    @classmethod
    def on(cls, under: Installed, folder: Path, label: str, snapshot: str | None = None) -> "Overlay":
        """The folder goes before those that were laid earlier."""
        build = f"{under.build} + {label}"
        if isinstance(under, Overlay):
            snapshot = snapshot or under.snapshot
            return replace(under, build=build, folders=(str(folder), *under.folders), snapshot=snapshot)
        kept = {each.name: getattr(under, each.name) for each in fields(Installed)}
        return replace(cls(**kept, under=under, folders=(str(folder),)), build=build, snapshot=snapshot)

    def command(self, launch: Launch, environ: Mapping[str, str]) -> Command:
        inherited = environ.get("PYTHONPATH") if self.kind == "host" else None
        path = os.pathsep.join(filter(None, [*self.folders, launch.env.get("PYTHONPATH", inherited)]))
        env, folders = {**launch.env, "PYTHONPATH": path}, (*launch.folders, *self.folders)
        return self.under.command(replace(launch, env=env, folders=folders), environ)

    def outside_pid(self, name: str, environ: Mapping[str, str]) -> int | None:
        return self.under.outside_pid(name, environ)


def run_to_end(
    argv: Sequence[str], environ: Mapping[str, str], doing: str, *, reassure: bool = False
) -> Generator[str, None, None]:
    """Yields the command's lines as they come. It ends with us, however we end.

    With `reassure`, a command that stays silent for a long time gets a line of ours.
    """
    began = last_line = time.monotonic()
    with Process(Command(argv, environ), stop_s=5) as process:
        status = None
        while status is None:
            if (status := process.exit_status(wait_s=0.5)) is not None:
                process.stop()
            # Not `yield from`: Ray resumes a generator with `send`, which a list's iterator lacks.
            for line in filter(str.strip, process.new_log().splitlines()):
                last_line = time.monotonic()
                yield line
            if reassure and time.monotonic() - last_line > _MAX_SILENCE_S:
                last_line = time.monotonic()
                yield f"{doing} has taken {last_line - began:.0f} s so far."
        if status:
            raise Failure(Status.SETUP_FAILED, f"{doing} failed: {last_lines(process.log())}")


def last_lines(log: str) -> str:
    return " ".join(" ".join(log.splitlines()[-6:]).split())[-800:]


def ask(
    argv: Sequence[str], environ: Mapping[str, str], wait_s: float | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs a short command. After `wait_s`, it is killed with all that it started."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        argv, env=environ, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True, process_group=0
    ) as process:
        try:
            output, errors = process.communicate(timeout=wait_s)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, errors = "", f"It timed out after {wait_s:g} s."
    return subprocess.CompletedProcess(argv, process.returncode, output, errors)


def silently(steps: Generator[str, None, _Result]) -> _Result:
    """Runs the steps to their end, without their lines of progress."""
    *_, result = with_result(steps)
    return cast(_Result, result)


def own_architecture() -> str:
    return os.uname().machine


@contextmanager
def alone_with(path: Path) -> Generator[None, None, None]:
    """One builder at a time, also among nodes that share the folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        yield
