"""One connection to the server. Its reads carry the time at which the kernel received them."""

import socket
import ssl
import struct
from contextlib import suppress

CONNECT_S = 5

_READ_BYTES = 16_384  # a whole TLS record, so that none waits where epoll cannot see it
_SO_TIMESTAMPNS = 35  # Linux's, which `socket` does not name
_TIMESPEC = struct.Struct("ll")
_STAMP_BYTES = socket.CMSG_SPACE(_TIMESPEC.size)
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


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
