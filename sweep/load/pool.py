"""Holds a load generator's connections. It opens them in the background and reads those with data."""

import select
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from time import sleep

from sweep.core.target import Target
from sweep.load.connection import CONNECT_S, Connection

_OPENING_AT_ONCE = 32  # below any listen backlog
_EPOLL_GRAIN_S = 0.001


class Pool:
    def __init__(self, target: Target) -> None:
        (self._host, self._port), self._tls = target.address, target.tls()
        self.idle: dict[Connection, None] = {}
        self.opening: set[Future[Connection]] = set()
        self._opened: SimpleQueue[Future[Connection]] = SimpleQueue()
        self._openers = ThreadPoolExecutor(_OPENING_AT_ONCE)
        self._gave_no_answer = False
        self._epoll = select.epoll()
        self._by_fd: dict[int, Connection] = {}

    def open_another(self) -> None:
        future = self._openers.submit(self._open)
        self.opening.add(future)
        future.add_done_callback(self._opened.put)

    def newly_opened(self, wait: bool = False) -> Iterator[Connection | str]:
        """Yields each connection that has just opened, or a message that says why it could not."""
        while self.opening and (wait or not self._opened.empty()):
            self.opening.remove(future := self._opened.get())
            try:
                connection = future.result()
            except (OSError, UnicodeError) as error:
                yield f"Cannot connect to {self._host}:{self._port}: {error}"
            else:
                self._by_fd[connection.fd] = connection
                self._epoll.register(connection.fd, select.EPOLLIN)
                yield connection

    def keep(self, connection: Connection) -> None:
        connection.was_idle = True
        self.idle[connection] = None

    def drop(self, connection: Connection) -> None:
        self.idle.pop(connection, None)
        self._epoll.unregister(connection.fd)
        self._by_fd.pop(connection.fd).close()

    def write(self, connection: Connection, data: bytes) -> None:
        was_blocked = bool(connection.unsent)
        connection.write(data)
        if was_blocked != bool(connection.unsent):
            self._epoll.modify(connection.fd, select.EPOLLIN | (0 if was_blocked else select.EPOLLOUT))

    def read(self, wait_s: float) -> list[tuple[Connection, tuple[bytes | None, float]]]:
        """Waits at most `wait_s` for data, and returns what came. It also continues unfinished writes."""
        if self.opening:
            wait_s = min(wait_s, _EPOLL_GRAIN_S / 4)
        # epoll rounds its timeout up, which would send scheduled requests late.
        ready = self._epoll.poll(max(wait_s - _EPOLL_GRAIN_S, 0))
        if not ready and 0 < wait_s <= _EPOLL_GRAIN_S:
            sleep(wait_s)
        reads, by_fd = [], self._by_fd
        for fd, _ in ready:
            connection = by_fd[fd]
            if connection.unsent:
                self.write(connection, connection.unsent)
            reads.append((connection, connection.read()))
        return reads

    def close(self) -> None:
        self._openers.shutdown(wait=False, cancel_futures=True)
        for future in self.opening:
            future.add_done_callback(_close_if_opened)
        for connection in self._by_fd.values():
            connection.close()
        self._epoll.close()

    def _open(self) -> Connection:
        if not self._gave_no_answer:  # after one timeout, later attempts fail at once
            try:
                return Connection(self._host, self._port, self._tls)
            except TimeoutError:
                self._gave_no_answer = True
        raise TimeoutError(f"no answer in {CONNECT_S} s")


def _close_if_opened(future: Future[Connection]) -> None:
    if not future.cancelled() and not future.exception():
        future.result().close()
