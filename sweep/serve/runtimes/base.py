"""What every runtime offers."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from sweep.errors import Failure
from sweep.plan.values import Runtime
from sweep.serve.process import Command, Process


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


@dataclass(frozen=True)
class Installed(ABC):
    build: str  # a version or a digest: rows of another build do not count as done
    # What makes another node, or a resumed run, use the same image. Only a registry's images have one.
    pin: str | None = field(default=None, kw_only=True)

    @property
    @abstractmethod
    def kind(self) -> str: ...

    @abstractmethod
    def command(self, launch: Launch, environ: Mapping[str, str]) -> Command: ...

    def outside_pid(self, name: str, environ: Mapping[str, str]) -> int | None:
        """The launch's first process, where a daemon starts it and it is no descendant of ours."""
        return None


def run_to_end(argv: Sequence[str], environ: Mapping[str, str], doing: str) -> Generator[str, None, None]:
    """Yields the command's lines as they come. It ends with us, however we end."""
    with Process(Command(argv, environ), stop_s=5) as process:
        while (status := process.exit_status(wait_s=0.5)) is None:
            yield from _new_lines(process)
        process.stop()
        yield from _new_lines(process)
        if status:
            last_lines = " ".join(" ".join(process.log().splitlines()[-6:]).split())
            raise Failure("setup_failed", f"{doing} failed: {last_lines[-800:]}")


def _new_lines(process: Process) -> Generator[str, None, None]:
    """A generator, because Ray resumes us with `send`, which an iterator over a list does not have."""
    for line in process.new_log().splitlines():  # noqa: UP028
        yield line


@contextmanager
def alone_with(path: Path) -> Generator[None, None, None]:
    """One builder at a time, also among nodes that share the folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        yield
