"""How long a server waited for a CPU, and whether other programs were the cause. This runs on its node."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from sweep.node import watchdog

_MAX_WAIT = 0.1  # of the time, for the thread that waited longest
_MIN_OTHER_CORES = 0.25
_MIN_SECONDS = 0.5  # the kernel counts CPU time in steps of 10 ms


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
