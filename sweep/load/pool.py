"""The load generator's connections. They are opened in the background, and the kernel dates each read."""

import select
import socket
import ssl
import struct
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from time import sleep

from sweep.core.target import Target

CONNECT_S = 5

_READ_BYTES = 16_384  # a whole TLS record, so that none waits where epoll cannot see it
_SO_TIMESTAMPNS = 35  # Linux's, which `socket` does not name
_TIMESPEC = struct.Struct("ll")
_STAMP_BYTES = socket.CMSG_SPACE(_TIMESPEC.size)
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

_OPENING_AT_ONCE = 32  # below any listen backlog
_EPOLL_GRAIN_S = 0.001


class Connection:
    """The constructor blocks until the connection is open, or raises OSError. No other method blocks."""

    __slots__ = ("_is_plain", "_socket", "fd", "unsent", "was_idle")

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None) -> None:
        opened = socket.create_connection((host, port), CONNECT_S)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        with suppress(OSError):  # a sandbox's kernel may not support timestamps
            opened.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, True)
        self._socket = tls.wrap_socket(opened, server_hostname=host) if tls else opened
        self._socket.setblocking(False)
        self._is_plain = tls is None
        self.fd = self._socket.fileno()
        self.unsent = b""
        self.was_idle = False

    def read(self) -> tuple[bytes | None, float]:
        """Returns the bytes that have arrived, and the wall-clock time at which they did.

        The bytes are None if there are none yet, and empty once the connection has closed. The time is 0
        if the kernel gave none.
        """
        try:
            if not self._is_plain:
                return self._socket.recv(_READ_BYTES), 0
            data, notes, _, _ = self._socket.recvmsg(_READ_BYTES, _STAMP_BYTES)
        except _NOT_NOW:
            return None, 0
        except OSError:
            return b"", 0
        if not notes:
            return data, 0
        seconds, nanoseconds = _TIMESPEC.unpack(notes[0][2])
        return data, seconds + nanoseconds * 1e-9

    def write(self, data: bytes) -> None:
        """Sends as much as the kernel has room for, and leaves the rest in `unsent`."""
        try:
            self.unsent = data[self._socket.send(data) :]
        except _NOT_NOW:
            self.unsent = data
        except OSError:  # the next read finds the end, after whatever the server had to say
            self.unsent = b""

    def close(self) -> None:
        self._socket.close()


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
