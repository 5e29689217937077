"""What every runtime offers, what `check` finds about one, and running commands to set one up."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar, cast

from filelock import FileLock

from sweep.core.errors import Failure, Status
from sweep.core.redact import secrets_in
from sweep.model import Runtime, Server
from sweep.node.actors import with_result
from sweep.node.process import Command, Process

_MAX_SILENCE_S = 30
_Result = TypeVar("_Result")
_MAX_WAIT_S = 300  # importing an engine from a cold network disk takes minutes
_OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1"}

# Files carry the question and the answer, because engines log to their output as they are imported.
_FRAME = """
import json, pathlib, sys
folder = pathlib.Path(sys.argv[1])
del sys.argv[1:]
question = json.loads((folder / "question.json").read_text())
{program}
(folder / "answer.json").write_text(json.dumps(answer))
"""


@dataclass(frozen=True)
class Problem:
    """Something that would make a run fail. Both fields are full sentences."""

    what: str
    remedy: str


class NoRoom(Problem):
    """The downloads do not fit on their disk."""


@dataclass(frozen=True)
class Caution:
    """Something that need not stop this run, but may stop a later one."""

    what: str


@dataclass(frozen=True)
class Unchecked:
    what: str


@dataclass(frozen=True)
class Download:
    """Something that is not here yet and can be fetched into `folder`."""

    name: str
    folder: str
    size_bytes: int | None = None


Finding = Problem | Caution | Unchecked | Download


class RuntimeUnavailable(Failure):
    """A runtime that cannot be made ready. A run stores it as a failure, and `check` lists it."""

    def __init__(self, what: str, remedy: str) -> None:
        super().__init__(Status.SETUP_FAILED, f"{what} {remedy}")
        self.problem = Problem(what, remedy)
        self.args = (what, remedy)  # so that it can be pickled


class CommandFailed(Failure):
    def __init__(self, doing: str, output: str) -> None:
        super().__init__(Status.SETUP_FAILED, f"{doing} failed: {output}")
        self.output = output
        self.args = (doing, output)  # so that it can be pickled


@dataclass(frozen=True)
class Launch:
    """A command, in the engine's terms, that is to run inside a runtime."""

    name: str  # unique to this launch
    runtime: Runtime
    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)  # the recipe's
    private_env: Mapping[str, str] = field(default_factory=dict)  # the runner's; it changes no figure
    gpu_ids: Sequence[str] = ()
    peer_gpu_ids: Sequence[str] = ()  # other workers' GPUs, with which it may trade KV through CUDA IPC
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
    mounted: tuple[str, ...] = ()  # where links in those folders lead, if that is outside the runtime
    withholds_secrets: bool = False  # its code may be a stranger's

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
        if self.withholds_secrets:
            launch, environ = _without_secrets(launch, environ)
        inherited = environ.get("PYTHONPATH") if self.kind == "host" else None
        path = os.pathsep.join(filter(None, [*self.folders, launch.env.get("PYTHONPATH", inherited)]))
        env, folders = {**launch.env, "PYTHONPATH": path}, (*launch.folders, *self.folders, *self.mounted)
        return self.under.command(replace(launch, env=env, folders=folders), environ)

    def outside_pid(self, name: str, environ: Mapping[str, str]) -> int | None:
        return self.under.outside_pid(name, environ)


def _without_secrets(launch: Launch, environ: Mapping[str, str]) -> tuple[Launch, dict[str, str]]:
    """Keeps only those that the recipe sets. The hub's token goes too, since the weights are here by now."""
    kept = {name: value for name, value in environ.items() if not secrets_in((), {name: value})}
    kept.pop("SSH_AUTH_SOCK", None)
    if launch.env.get("HF_HUB_OFFLINE") != "0":
        launch = replace(launch, env={name: text for name, text in launch.env.items() if name != "HF_TOKEN"})
    return launch, kept


def run_to_end(
    argv: Sequence[str], environ: Mapping[str, str], doing: str, *, report_silence: bool = False
) -> Generator[str, None, None]:
    """Yields the command's lines as they come. It ends with us, however we end.

    With `report_silence`, a command that stays silent for a long time gets a line of ours.
    """
    began = last_line = time.monotonic()
    with Process(Command(argv, environ), stop_s=5) as process:
        status = None
        while status is None:
            status = process.exit_status(wait_s=0.5)
            if status is not None:
                process.stop()
            # Not `yield from`: Ray resumes a generator with `send`, which a list's iterator lacks.
            for line in filter(str.strip, process.new_log().splitlines()):
                last_line = time.monotonic()
                yield line
            if report_silence and time.monotonic() - last_line > _MAX_SILENCE_S:
                last_line = time.monotonic()
                yield f"{doing} has taken {last_line - began:.0f} s so far."
        if status:
            raise CommandFailed(doing, last_lines(process.log()))


def last_lines(log: str) -> str:
    return " ".join(" ".join(log.splitlines()[-6:]).split())[-800:]


def run_briefly(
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
    *_, result = with_result(steps)
    return cast(_Result, result)


def own_architecture() -> str:
    return os.uname().machine


@contextmanager
def build_lock(path: Path) -> Generator[None, None, None]:
    """One builder at a time, also among nodes that share the folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        yield


def run_python(
    program: str, question: Any, server: Server, installed: Installed, environ: Mapping[str, str]
) -> Any:
    """Runs Python source in the server's runtime. The source reads `question` and sets `answer`."""
    is_python = server.program and re.fullmatch(r"python[\d.]*", Path(server.program[0]).name)
    with tempfile.TemporaryDirectory(prefix="sweep-", ignore_cleanup_errors=True) as folder:
        Path(folder, "question.json").write_text(json.dumps(question))
        Path(folder, "ask.py").write_text(_FRAME.format(program=program))
        argv = [server.program[0] if is_python else "python3", f"{folder}/ask.py", folder]
        name = f"sweep-ask-{uuid.uuid4().hex[:8]}"
        launch = Launch(name, server.runtime, argv, server.env, _OFFLINE, scratch=folder)
        with Process(installed.command(launch, environ), stop_s=2) as process:
            if process.exit_status(wait_s=_MAX_WAIT_S) is None:
                raise Failure(Status.SETUP_FAILED, f"It gave no answer in {_MAX_WAIT_S} s.")
            if not (answer := Path(folder, "answer.json")).exists():
                raise Failure(Status.SETUP_FAILED, process.cause())
            return json.loads(answer.read_text())
