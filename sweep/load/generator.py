"""Sends a batch from one event loop, in a closed or an open loop."""

import asyncio
import os
import ssl
from array import array
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from time import monotonic, thread_time
from typing import cast
from urllib.parse import quote, urlsplit

from sweep.load.batch import Batch
from sweep.load.reply import Reply
from sweep.load.target import Target

_CONNECT_S = 5
_CONNECTING_AT_ONCE = 64  # below any listen backlog
_SPARE_CONNECTIONS = 64  # in an open loop, so that no request waits for a handshake
_TICK_S = 0.02
_MOST_STREAMS = 65_536


@dataclass(slots=True)
class Exchange:
    """One request, on the machine's monotonic clock."""

    index: int
    due: float  # latency is counted from here
    sent: float
    reply: Reply
    reconnects: int = 0


@dataclass
class Share:
    """What one process sent, and how hard it worked."""

    exchanges: list[Exchange] = field(default_factory=list)
    lag_s: "array[float]" = field(default_factory=lambda: array("d"))
    cpu: float = 0
    origin: float = 0  # when sending began


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, generator: "Generator") -> None:
        self.generator = generator
        self.exchange: Exchange | None = None
        self.was_idle = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if (exchange := self.exchange) is None:
            return self.transport.abort()
        reply = exchange.reply
        reply.feed(data, monotonic())
        if reply.done:
            self.generator.finish(self, exchange)
        return None

    def connection_lost(self, error: Exception | None) -> None:
        self.generator.lost(self)


class Generator:
    def __init__(self, target: Target, batch: Batch, cap: int | None, stall_s: float) -> None:
        url = urlsplit(target.url)
        self._host, self._port = str(url.hostname), url.port or (443 if url.scheme == "https" else 80)
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        headers = {"Host": url.netloc, "Content-Type": "application/json", "Accept": "text/event-stream"}
        lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | target.headers).items())
        self._heads = [
            f"POST {quote(url.path, safe='/%')}/v1/{api} HTTP/1.1\r\n{lines}Content-Length: ".encode()
            for api in ("completions", "chat/completions")
        ]
        self._batch, self._cap, self._stall_s = batch, cap or _MOST_STREAMS, stall_s
        self._loop = asyncio.get_running_loop()
        self._idle: dict[Connection, None] = {}
        self._busy: set[Connection] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._gate = asyncio.Semaphore(_CONNECTING_AT_ONCE)
        self._finished = asyncio.Event()
        self._share = Share()
        self._tickets: Iterator[int] = iter(())
        self._next: int | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._in_flight = 0
        self._unreachable: str | None = None

    async def run(self, tickets: Iterator[int], start: Callable[[], float]) -> Share:
        """Connects, asks `start` when to begin, and sends the requests that `tickets` name."""
        self._spool = os.open(self._batch.path, os.O_RDONLY)
        try:
            wanted = self._cap if self._batch.due_s is None else min(self._cap, _SPARE_CONNECTIONS)
            await asyncio.gather(*(self._add_spare() for _ in range(min(wanted, len(self._batch.entries)))))
            self._tickets, self._share.origin = tickets, start()
            cpu = thread_time()
            self._pump()
            await self._watch()
            self._share.cpu = (thread_time() - cpu) / (monotonic() - self._share.origin)
        finally:
            self._stop("interrupted", "The run was stopped.")
            os.close(self._spool)
        return self._share

    def finish(self, connection: Connection, exchange: Exchange) -> None:
        connection.exchange = None
        self._busy.discard(connection)
        if exchange.reply.keep_alive:
            connection.was_idle = True
            self._idle[connection] = None
        else:
            connection.transport.abort()
        self._record(exchange)

    def lost(self, connection: Connection) -> None:
        self._idle.pop(connection, None)
        if (exchange := connection.exchange) is None:
            return
        if connection.was_idle and not exchange.reply.begun and not exchange.reconnects:
            # The server closed an idle connection just as we reused it.
            connection.exchange, exchange.reconnects = None, 1
            self._busy.discard(connection)
            self._in_background(self._connect_and_send(exchange))
        else:
            exchange.reply.closed()
            self.finish(connection, exchange)

    def _record(self, exchange: Exchange) -> None:
        exchange.reply.release()
        if exchange.reply.output_tokens:
            exchange.reply.texts.clear()
        self._share.exchanges.append(exchange)
        self._in_flight -= 1
        self._pump()

    def _pump(self) -> None:
        """Sends every request that is due, as far as the cap allows."""
        schedule = self._batch.due_s
        while self._in_flight < self._cap:
            if (index := next(self._tickets, None) if self._next is None else self._next) is None:
                if not self._in_flight:
                    self._finished.set()
                return
            now = monotonic()
            due = now if schedule is None else self._share.origin + schedule[index]
            if due > now:
                self._next = index
                self._timer = self._timer or self._loop.call_later(due - now, self._wake)
                return
            self._next = None
            self._in_flight += 1
            self._dispatch(Exchange(index, due, now, Reply(self._batch.entries[index].max_tokens)))

    def _wake(self) -> None:
        self._timer = None
        self._pump()

    def _dispatch(self, exchange: Exchange) -> None:
        if not self._idle:
            return self._in_background(self._connect_and_send(exchange))
        self._send(self._idle.popitem()[0], exchange)
        spares = len(self._idle) + len(self._tasks)
        if self._batch.due_s is not None and spares < min(_SPARE_CONNECTIONS, self._cap - self._in_flight):
            self._in_background(self._add_spare())
        return None

    def _send(self, connection: Connection, exchange: Exchange) -> None:
        entry = self._batch.entries[exchange.index]
        body = os.pread(self._spool, entry.size, entry.offset)
        message = b"%b%d\r\n\r\n%b" % (self._heads[entry.chat], entry.size, body)
        connection.exchange = exchange
        self._busy.add(connection)
        connection.transport.write(message)

    async def _connect(self) -> Connection:
        async with self._gate:
            if self._unreachable:
                raise OSError(self._unreachable)
            try:
                async with asyncio.timeout(_CONNECT_S):
                    _, connection = await self._loop.create_connection(
                        lambda: Connection(self), self._host, self._port, ssl=self._tls
                    )
            except TimeoutError:
                self._unreachable = f"no answer in {_CONNECT_S} s"  # so that each request need not wait again
                raise OSError(self._unreachable) from None
        return connection

    async def _add_spare(self) -> None:
        try:
            connection = await self._connect()
        except OSError:
            return  # the request that needs it will try again, and report the cause
        connection.was_idle = True
        if not connection.transport.is_closing():
            self._idle[connection] = None

    async def _connect_and_send(self, exchange: Exchange) -> None:
        try:
            connection = await self._connect()
            if connection.transport.is_closing():
                raise OSError("the server closed the connection")
        except OSError as error:
            exchange.reply.fail("unreachable", f"Cannot connect to {self._host}:{self._port}: {error}")
            return self._record(exchange)
        return self._send(connection, exchange)

    def _in_background(self, work: Coroutine[None, None, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _watch(self) -> None:
        """Samples the loop's own lag, and gives up when no stream has had a token for too long."""
        finished = asyncio.ensure_future(self._finished.wait())
        progress = checked = monotonic()
        answered = 0
        while not finished.done():
            expected = monotonic() + _TICK_S
            await asyncio.wait([finished], timeout=_TICK_S)
            now = monotonic()
            self._share.lag_s.append(max(now - expected, 0))
            if not self._in_flight:
                progress = now
            elif now - checked > min(1, self._stall_s / 4):
                # A queued or preempted request may wait long, so any stream's token counts as progress.
                replies = [c.exchange.reply for c in self._busy if c.exchange]
                replies += [exchange.reply for exchange in self._share.exchanges[answered:]]
                progress = max([progress, *(reply.times[-1] for reply in replies if reply.times)])
                checked, answered = now, len(self._share.exchanges)
                if now - progress > self._stall_s:
                    self._stop("stalled", f"No stream had a token for {self._stall_s:g} s.")

    def _stop(self, status: str, error: str) -> None:
        self._tickets, self._next = iter(()), None
        for task in self._tasks:
            task.cancel()
        for connection in list(self._busy):
            if exchange := connection.exchange:
                exchange.reply.fail(status, error)
                self.finish(connection, exchange)
        for connection in list(self._idle):
            connection.transport.abort()
        self._finished.set()
