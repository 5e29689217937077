"""A command that runs under a watchdog, its log, and how long other programs kept it from a CPU."""

import json
import os
import re
import select
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from sweep.core.redact import scrub, secrets_in
from sweep.node import watchdog

_WATCHDOG = Path(__file__).with_name("watchdog.py")
_KILL_S = 75  # after the grace period: for SIGKILL to act and a container to be removed
_TAIL_BYTES = 2**20
_ERROR_LINE = re.compile(r"\w*(Error|Exception)\b ?:|\berror:|out of memory|\bKilled\b|Segmentation fault")
# Lines that look like errors but are not the cause, such as one that only refers to an earlier error.
_NOT_THE_CAUSE = re.compile(
    r"See (root cause|stack trace) \(?above|EngineDeadError|Ignore import|Failed to import|WARNING"
)
_OUR_POLLS = re.compile(r"tower_http::trace::on_failure")  # Dynamo logs each early health check as an error
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_MAX_WAIT = 0.1  # of the time, for the thread that waited longest
_MIN_OTHER_CORES = 0.25
_MIN_SECONDS = 0.5  # the kernel counts CPU time in steps of 10 ms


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
        lines = [line for line in lines if not _OUR_POLLS.search(line)]
        errors = [
            line for line in lines[-500:] if _ERROR_LINE.search(line) and not _NOT_THE_CAUSE.search(line)
        ]
        memory = [line for line in errors if "out of memory" in line.lower()]
        return (memory[:1] or errors[-1:] or lines[-1:] or ["(the log is empty)"])[0][:600]

    def _log_size(self) -> int:
        return os.fstat(self._log.fileno()).st_size


class CpuReading(NamedTuple):
    """Running totals, in seconds."""

    at_s: float
    waited_s: dict[str, float]  # by each of the server's threads, while it was ready to run
    busy_s: float  # of the CPUs that the server may use
    ours_s: dict[int, tuple[int, float]]  # for each process of the sweep, its last CPU and its CPU time
    cpus: frozenset[int]


class CpuWait(NamedTuple):
    share: float  # of the time, for the server's thread that waited longest
    other_cores: float  # what other programs used of the server's CPUs

    @property
    def is_starved(self) -> bool:
        """A server that waits only for its own threads, or for our client, is as fast as this node allows."""
        return self.share > _MAX_WAIT and self.other_cores > _MIN_OTHER_CORES


def read_cpus(server: Collection[psutil.Process]) -> CpuReading:
    waited_s, cpus = {}, set[int]()
    for process in server:
        with suppress(OSError, psutil.Error):  # it has ended, or the kernel keeps no such figures
            cpus.update(process.cpu_affinity())
            for thread in Path(f"/proc/{process.pid}/task").iterdir():
                waited_s[thread.name] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    each_cpu = enumerate(psutil.cpu_times(percpu=True))
    busy_s = sum(times.user + times.nice + times.system for cpu, times in each_cpu if cpu in cpus)
    return CpuReading(time.monotonic(), waited_s, busy_s, _our_cpu_times(server), frozenset(cpus))


def cpu_wait(before: CpuReading, after: CpuReading) -> CpuWait | None:
    seconds = after.at_s - before.at_s
    if seconds < _MIN_SECONDS or not after.waited_s:
        return None
    waited_s = max(total - before.waited_s.get(thread, 0) for thread, total in after.waited_s.items())
    ours_s = sum(
        total - before.ours_s.get(pid, (cpu, 0))[1]
        for pid, (cpu, total) in after.ours_s.items()
        if cpu in after.cpus
    )
    return CpuWait(min(waited_s / seconds, 1), max(after.busy_s - before.busy_s - ours_s, 0) / seconds)


def _our_cpu_times(server: Iterable[psutil.Process]) -> dict[int, tuple[int, float]]:
    """The sweep's processes are its servers, this actor, its Ray node and a driver that started that node."""
    found = {each.pid: each.info for each in psutil.process_iter(["ppid", "name", "cpu_num", "cpu_times"])}
    children = defaultdict(list)
    for pid, info in found.items():
        children[info["ppid"]].append(pid)
    this = psutil.Process()
    roots = [pid for pid, info in found.items() if info["name"] == watchdog.NAME]
    roots += [this.pid, *(each.pid for each in server)]
    roots += [parent.ppid() for parent in this.parents() if parent.name() == "raylet" and parent.ppid() > 1]
    ours = set[int]()
    while roots:
        ours.add(pid := roots.pop())
        roots += (child for child in children[pid] if child not in ours)
    known = {pid: found[pid] for pid in ours if pid in found and found[pid]["cpu_times"]}
    return {pid: (info["cpu_num"], sum(info["cpu_times"][:4])) for pid, info in known.items()}
