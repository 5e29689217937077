"""Runs the load generator in this process or, when one process is not enough, in several."""

import multiprocessing
import os
import resource
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import count
from multiprocessing.connection import Connection, wait
from multiprocessing.sharedctypes import Synchronized
from time import monotonic

from sweep.core.errors import Failure, Status
from sweep.core.target import Target
from sweep.core.user_code import UserFile, loaded_files
from sweep.load.generator import LoadGenerator
from sweep.load.sources import ClientProcess, RequestSource
from sweep.load.summary import ClientReport

_OTHER_FILES = 128
_ATTEND_EVERY_S = 0.05
_SPAWN = multiprocessing.get_context("spawn")


def raise_file_limit(streams: int) -> None:
    """Raises the soft limit on open files to the hard limit, because each stream needs a socket."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < streams + _OTHER_FILES:
        message = f"{streams} streams need more open files than the hard limit (ulimit -Hn) of {hard}."
        raise Failure(Status.SETUP_FAILED, message)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class Clients(ExitStack):
    """The client processes. They are slow to start, so they are kept from one point to the next."""

    def __init__(self, stall_s: float) -> None:
        super().__init__()
        self._stall_s = stall_s
        self._pipes: list[Connection] = []

    def start(self, processes: int, attended: bool = False) -> None:
        """Starts the processes that are missing. A single client runs in this one, unless it is attended."""
        while processes > max(not attended, len(self._pipes)):
            if not self._pipes:
                self._next_ticket: Synchronized[int] = _SPAWN.Value("q")
            ours, theirs = _SPAWN.Pipe()
            arguments = (theirs, self._next_ticket, loaded_files())
            child = _SPAWN.Process(target=_run_client, args=arguments, daemon=True)
            child.start()
            theirs.close()
            self.callback(child.join)
            self.callback(child.kill)
            self._pipes.append(ours)

    def send(
        self,
        target: Target,
        source: RequestSource,
        processes: int = 1,
        attend: Callable[[], None] | None = None,
    ) -> list[ClientReport]:
        """Sends everything that `source` has to give, and returns a report from each process.

        Meanwhile it calls `attend` again and again, in a process that times no stream.
        """
        if processes == 1 and not attend:
            return [LoadGenerator(target, source, self._stall_s).run(ClientProcess(0, 1, count()))]
        self.start(processes, attended=True)
        self._next_ticket.value = 0
        pipes = self._pipes[:processes]
        try:
            for rank, pipe in enumerate(pipes):
                pipe.send((target, source, self._stall_s, rank, processes))
            for pipe in pipes:
                pipe.recv()  # its connections are open
            origin = monotonic()
            for pipe in pipes:
                pipe.send(origin)
            reports: dict[object, ClientReport] = {}
            while busy := [pipe for pipe in pipes if pipe not in reports]:
                ready = wait(busy, _ATTEND_EVERY_S if attend else None)
                reports |= {pipe: pipe.recv() for pipe in busy if pipe in ready}
                if attend:
                    attend()
            return [reports[pipe] for pipe in pipes]
        except BaseException as error:
            self.close()  # or the others would go on sending
            self._pipes = []
            if isinstance(error, EOFError | OSError):
                raise Failure(Status.CLIENT_DIED, "One of the load generator's processes died.") from None
            raise


def _run_client(pipe: Connection, next_ticket: "Synchronized[int]", user_files: Sequence[UserFile]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent ends this process
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for file in user_files:
        file.load()

    def draw_ticket() -> int:
        with next_ticket.get_lock():
            next_ticket.value += 1
            return next_ticket.value - 1

    def start_clock() -> float:
        pipe.send(None)
        return float(pipe.recv())

    while True:
        target, source, stall_s, rank, processes = pipe.recv()
        process = ClientProcess(rank, processes, iter(draw_ticket, None))
        pipe.send(LoadGenerator(target, source, stall_s).run(process, start_clock))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os._exit(1)
