"""A command that runs under a watchdog, and its log."""

import json
import os
import re
import select
import subprocess
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from sweep.core.redact import scrub, secrets_in

_WATCHDOG = Path(__file__).with_name("watchdog.py")
_KILL_S = 75  # after the grace period: for SIGKILL to act and a container to be removed
_TAIL_BYTES = 2**20
_ERROR_LINE = re.compile(r"\w*(Error|Exception)\b ?:|\berror:|out of memory|\bKilled\b|Segmentation fault")
# Lines that look like errors but are not the cause, such as one that only refers to an earlier error.
_NOT_THE_CAUSE = re.compile(
    r"See (root cause|stack trace) \(?above|EngineDeadError|Ignore import|Failed to import|WARNING"
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    shown: Sequence[str] = ()  # what a person would type for the same effect
    cleanup: Sequence[str] = ()  # a command that removes the container, which is not our child process


class Process(AbstractContextManager["Process"]):
    def __init__(
        self,
        command: Command,
        stop_s: float,
        cpus: Collection[int] = (),
        locks: Sequence[int] = (),
        scratch: str | None = None,
    ) -> None:
        """Starts the command on `cpus`. When it is stopped, it has `stop_s` to exit before it is killed.

        `locks` are file descriptors, which the watchdog keeps open until the command's last process is
        gone. It then removes the folder `scratch`.
        """
        self._stop_s = stop_s
        self._secrets = secrets_in(command.argv, command.env)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it has no name, so no secret stays on the node
        self._bytes_read = 0
        self._status: int | None = None
        starter = subprocess.Popen(
            [sys.executable, "-P", _WATCHDOG],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            pass_fds=locks,
            bufsize=0,
        )
        assert starter.stdin and starter.stdout
        self._stdin, self._stdout = starter.stdin, starter.stdout
        what = {"argv": command.argv, "env": dict(command.env), "cleanup": command.cleanup}
        how = {"stop_s": stop_s, "cpus": list(cpus), "scratch": scratch}
        self._stdin.write(json.dumps({**what, **how}).encode() + b"\n")
        starter.wait()
        self._roots: list[psutil.Process] = []  # the watchdog, and then the command
        with suppress(psutil.Error, ValueError):
            self._roots = [psutil.Process(int(pid)) for pid in self._stdout.readline().split()]

    def __exit__(self, *error: object) -> None:
        self.stop()
        self._log.close()

    def exit_status(self, wait_s: float = 0) -> int | None:
        """Waits up to `wait_s` for the command to exit. Returns None if it is still running."""
        if self._status is None and select.select([self._stdout], [], [], wait_s)[0]:
            self._status = int(self._stdout.readline() or -9)  # empty if the watchdog was killed
        return self._status

    def descendants(self) -> set[psutil.Process]:
        found = set(self._roots[1:])
        for process in self._roots:
            with suppress(psutil.Error):
                found.update(process.children(recursive=True))
        return found

    def stop(self) -> None:
        if self._stdin.closed:
            return
        self._stdin.close()
        while select.select([self._stdout], [], [], self._stop_s + _KILL_S)[0] and self._stdout.readline():
            pass
        self._status = self._status or 0
        self._stdout.close()
        for process in self.descendants():  # some are left only if the watchdog itself was killed
            with suppress(psutil.Error):
                process.kill()

    def new_log(self) -> str:
        """Returns the lines logged since the last call. Half a line waits, as it may hold half a secret."""
        unread = os.pread(self._log.fileno(), self._log_size() - self._bytes_read, self._bytes_read)
        if not self._stdin.closed:
            unread = unread[: max(unread.rfind(b"\n"), unread.rfind(b"\r")) + 1]
        self._bytes_read += len(unread)
        return scrub(unread.decode(errors="replace"), self._secrets)

    def log(self, start: int = 0) -> str:
        return scrub(os.pread(self._log.fileno(), _TAIL_BYTES, start).decode(errors="replace"), self._secrets)

    def cause(self) -> str:
        """The line of the log that best says what went wrong."""
        tail = self.log(max(0, self._log_size() - _TAIL_BYTES))
        lines = [line.strip() for line in _COLOUR.sub("", tail).splitlines() if line.strip()]
        errors = [
            line for line in lines[-500:] if _ERROR_LINE.search(line) and not _NOT_THE_CAUSE.search(line)
        ]
        memory = [line for line in errors if "out of memory" in line.lower()]
        return (memory[:1] or errors[-1:] or lines[-1:] or ["(the log is empty)"])[0][:600]

    def _log_size(self) -> int:
        return os.fstat(self._log.fileno()).st_size
