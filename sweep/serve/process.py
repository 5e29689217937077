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

from sweep.redact import scrub, secrets_in

_WATCHDOG = Path(__file__).with_name("watchdog.py")
_KILL_S = 75  # after the grace period: for SIGKILL to act and a container to be removed
_TAIL_BYTES = 2**20
_ERROR_LINE = re.compile(r"\w*(Error|Exception)\b ?:|\berror:|out of memory|\bKilled\b|Segmentation fault")
# An engine's last error only points back at the first.
_ECHO = re.compile(
    r"See (root cause|stack trace) \(?above|EngineDeadError|Ignore import|Failed to import|WARNING"
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    shown: Sequence[str] = ()  # what a person would type for the same effect
    cleanup: Sequence[str] = ()  # removes what is no child of ours: a container


class Process(AbstractContextManager["Process"]):
    def __init__(
        self,
        command: Command,
        stop_s: float,
        cpus: Collection[int] = (),
        locks: Sequence[int] = (),
        scratch: str | None = None,
    ) -> None:
        """The watchdog holds `locks` until the last process is gone, and then removes `scratch`."""
        self._stop_s = stop_s
        self._secrets = secrets_in(command.argv, command.env)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - no name, so no secret stays on the node
        self._shipped = 0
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
        self._leash, self._news = starter.stdin, starter.stdout
        what = {"argv": command.argv, "env": dict(command.env), "cleanup": command.cleanup}
        how = {"stop_s": stop_s, "cpus": list(cpus), "scratch": scratch}
        self._leash.write(json.dumps({**what, **how}).encode() + b"\n")
        starter.wait()
        self._family: list[psutil.Process] = []
        with suppress(psutil.Error, ValueError):
            self._family = [psutil.Process(int(pid)) for pid in self._news.readline().split()]

    def __exit__(self, *error: object) -> None:
        self.stop()
        self._log.close()

    def exit_status(self, wait_s: float = 0) -> int | None:
        """None while it runs."""
        if self._status is None and select.select([self._news], [], [], wait_s)[0]:
            self._status = int(self._news.readline() or -9)  # no word means that the watchdog was killed
        return self._status

    def descendants(self) -> set[psutil.Process]:
        found = set(self._family[1:])
        for process in self._family:
            with suppress(psutil.Error):
                found.update(process.children(recursive=True))
        return found

    def stop(self) -> None:
        if self._leash.closed:
            return
        self._leash.close()
        while select.select([self._news], [], [], self._stop_s + _KILL_S)[0] and self._news.readline():
            pass
        self._status = self._status or 0
        self._news.close()
        for process in self.descendants():  # only if the watchdog itself was killed
            with suppress(psutil.Error):
                process.kill()

    def new_log(self) -> str:
        """What was written since the last call: whole lines, so that no secret is cut in two."""
        unread = os.pread(self._log.fileno(), self._log_size() - self._shipped, self._shipped)
        if not self._leash.closed:
            unread = unread[: max(unread.rfind(b"\n"), unread.rfind(b"\r")) + 1]
        self._shipped += len(unread)
        return scrub(unread.decode(errors="replace"), self._secrets)

    def log(self, start: int = 0) -> str:
        return scrub(os.pread(self._log.fileno(), _TAIL_BYTES, start).decode(errors="replace"), self._secrets)

    def cause(self) -> str:
        """The line of the log that best says what went wrong."""
        tail = self.log(max(0, self._log_size() - _TAIL_BYTES))
        lines = [line.strip() for line in _COLOUR.sub("", tail).splitlines() if line.strip()]
        errors = [line for line in lines[-500:] if _ERROR_LINE.search(line) and not _ECHO.search(line)]
        memory = [line for line in errors if "out of memory" in line.lower()]
        return (memory[:1] or errors[-1:] or lines[-1:] or ["(the log is empty)"])[0][:600]

    def _log_size(self) -> int:
        return os.fstat(self._log.fileno()).st_size
