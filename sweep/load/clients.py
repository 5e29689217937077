"""Runs the generator in this process or, when one is not enough, in several."""

import gc
import multiprocessing
import os
import resource
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from multiprocessing.sharedctypes import Synchronized
from time import monotonic

from sweep.errors import Failure
from sweep.load.batch import Batch
from sweep.load.generator import Generator, Share
from sweep.load.target import Target
from sweep.plan.values import Load

_STREAMS_A_PROCESS = 1024
_TOKENS_A_SECOND_A_PROCESS = 80_000
_OTHER_FILES = 128


def raise_file_limit(streams: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < streams + _OTHER_FILES:
        raise Failure(
            "setup_failed",
            f"{streams} streams need more open files than the hard limit (ulimit -Hn) of {most}.",
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def processes_for(load: Load) -> int:
    tokens_a_second = (load.request_rate or 0) * (load.output_tokens or (0, 0))[1]
    needed = max((load.concurrency or 0) / _STREAMS_A_PROCESS, tokens_a_second / _TOKENS_A_SECOND_A_PROCESS)
    wanted = load.client_processes or min(int(needed) + 1, len(os.sched_getaffinity(0)))
    return min(wanted, load.concurrency or wanted)


class Clients(ExitStack):
    """Helper processes are kept from point to point. They share one clock and one queue of requests."""

    def __init__(self, stall_s: float) -> None:
        super().__init__()
        self._stall_s = stall_s
        self._context = multiprocessing.get_context("spawn")
        self._taken: Synchronized[int] | None = None
        self._pipes: list[Connection] = []

    def start(self, processes: int) -> None:
        while 1 < processes > len(self._pipes):
            self._taken = self._taken or self._context.Value("q")
            ours, theirs = self._context.Pipe()
            helper = self._context.Process(target=_serve, args=(theirs, self._taken), daemon=True)
            helper.start()
            theirs.close()
            self.callback(helper.join)
            self.callback(helper.kill)
            self._pipes.append(ours)

    def send(
        self, target: Target, batch: Batch, indexes: Sequence[int], cap: int | None, processes: int = 1
    ) -> list[Share]:
        if processes == 1:
            return [_generate(target, batch, cap, self._stall_s, iter(indexes), monotonic)]
        self.start(processes)
        assert self._taken
        self._taken.value = 0
        pipes = self._pipes[:processes]
        try:
            for rank, pipe in enumerate(pipes):
                own_cap = cap and len(range(rank, cap, processes))
                pipe.send((target, batch, own_cap, self._stall_s, indexes))
            for pipe in pipes:
                pipe.recv()  # its connections are open
            origin = monotonic()
            for pipe in pipes:
                pipe.send(origin)
            return [pipe.recv() for pipe in pipes]
        except (EOFError, OSError):
            self.close()
            self._pipes, self._taken = [], None
            raise Failure("client_died", "A process of the load generator died.") from None


def _generate(
    target: Target,
    batch: Batch,
    cap: int | None,
    stall_s: float,
    tickets: Iterator[int],
    start: Callable[[], float],
) -> Share:
    gc.disable()  # a collection would pause every stream
    try:
        return Generator(target, batch, tickets, cap, stall_s).run(start)
    finally:
        gc.enable()


def _serve(pipe: Connection, taken: "Synchronized[int]") -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its helpers
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    def tickets(indexes: Sequence[int]) -> Iterator[int]:
        while True:
            with taken.get_lock():
                position = taken.value
                taken.value += 1
            if position >= len(indexes):
                return
            yield indexes[position]

    def start() -> float:
        pipe.send(None)
        origin: float = pipe.recv()
        return origin

    while True:
        target, batch, cap, stall_s, indexes = pipe.recv()
        pipe.send(_generate(target, batch, cap, stall_s, tickets(indexes), start))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os._exit(1)
