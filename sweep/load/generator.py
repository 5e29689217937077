"""Sends a batch from one thread, in a closed or an open loop."""

import os
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from time import monotonic, sleep, thread_time, time

from sweep.load.batch import Batch
from sweep.load.connection import Connection
from sweep.load.pool import Pool
from sweep.load.reply import Reply
from sweep.load.target import Target

_SPARE_CONNECTIONS = 64  # in an open loop, so that no request waits for a handshake
_SENDS_A_TURN = 64  # so that a burst of requests does not hold up reading
_TICK_S = 0.02
_CROWD = 128  # streams
_PAUSE_S = 0.001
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
    lag_s: "array[float]" = field(default_factory=lambda: array("d", [0]))
    cpu: float = 0
    origin: float = 0  # when sending began


class Generator:
    """Sends the requests of `batch` that `tickets` name, at most `cap` at once."""

    def __init__(
        self, target: Target, batch: Batch, tickets: Iterator[int], cap: int | None, stall_s: float
    ) -> None:
        self._batch, self._tickets, self._cap, self._stall_s = batch, tickets, cap or _MOST_STREAMS, stall_s
        self._heads = [target.post_head(route) for route in ("/v1/completions", "/v1/chat/completions")]
        self._pool = Pool(target)
        self._share = Share()
        self._next: int | None = None  # a ticket that is not yet due
        self._waiting: deque[Exchange] = deque()  # for a connection
        self._streaming: dict[Connection, Exchange] = {}
        self._wall_clock_lead = _wall_clock_lead()
        self._progress = 0.0  # when any stream last had a token, as far as is known
        self._may_pause = False

    def run(self, start: Callable[[], float]) -> Share:
        """Connects, and then asks `start` when sending begins."""
        with closing(self._pool), Path(self._batch.path).open("rb") as self._spool:
            wanted = self._cap if self._batch.due_s is None else min(self._cap, _SPARE_CONNECTIONS)
            for _ in range(min(wanted, len(self._batch.entries))):
                self._pool.open_another()
            self._take_new_connections(wait=True)
            self._share.origin = self._progress = start()
            cpu = thread_time()
            self._send_and_receive()
            self._share.cpu = (thread_time() - cpu) / (monotonic() - self._share.origin)
        return self._share

    @property
    def _in_flight(self) -> int:
        return len(self._streaming) + len(self._waiting)

    def _send_and_receive(self) -> None:
        tick = monotonic() + _TICK_S
        while (next_due := self._send_what_is_due()) < inf or self._in_flight:
            if self._may_pause and next_due > monotonic() + _PAUSE_S:
                sleep(_PAUSE_S)
            self._receive(wait_s=min(next_due, tick) - monotonic())
            if self._pool.opening:
                self._take_new_connections()
            if (now := monotonic()) >= tick:
                self._share.lag_s.append(now - tick)
                self._wall_clock_lead, tick = _wall_clock_lead(), now + _TICK_S
                if self._has_stalled(now):
                    return self._give_up()
        return None

    def _send_what_is_due(self) -> float:
        """Returns when there will be more to send: never, while the cap is reached or no ticket is left."""
        schedule = self._batch.due_s
        for _ in range(_SENDS_A_TURN):
            if self._in_flight >= self._cap:
                return inf
            if (index := next(self._tickets, None) if self._next is None else self._next) is None:
                return inf
            if schedule and (due := self._share.origin + schedule[index]) > monotonic():
                self._next = index
                return due
            self._next = None
            reply, now = Reply(self._batch.entries[index].max_tokens), monotonic()
            self._dispatch(Exchange(index, due if schedule else now, now, reply))
        return 0

    def _dispatch(self, exchange: Exchange) -> None:
        pool = self._pool
        if not self._in_flight:
            self._progress = exchange.sent
        if pool.idle:
            self._send(pool.idle.popitem()[0], exchange)
        else:
            self._waiting.append(exchange)
        spares = min(_SPARE_CONNECTIONS, self._cap - self._in_flight) if self._batch.due_s else 0
        if len(pool.idle) + len(pool.opening) < len(self._waiting) + spares:
            pool.open_another()

    def _send(self, connection: Connection, exchange: Exchange) -> None:
        entry = self._batch.entries[exchange.index]
        body = os.pread(self._spool.fileno(), entry.size, entry.offset)
        message = b"%b%d\r\n\r\n%b" % (self._heads[entry.chat], entry.size, body)
        self._streaming[connection] = exchange
        exchange.sent = monotonic()
        if self._batch.due_s is None and connection.was_idle:
            exchange.due = exchange.sent  # fetching a prompt is none of the server's time
        self._pool.write(connection, message)

    def _take_new_connections(self, wait: bool = False) -> None:
        for opened in self._pool.newly_opened(wait):
            if isinstance(opened, Connection) and self._waiting:
                self._send(opened, self._waiting.popleft())
            elif isinstance(opened, Connection):
                self._pool.keep(opened)
            elif len(self._waiting) > len(self._pool.opening):  # or else it was only a spare
                self._waiting[0].reply.fail("unreachable", opened)
                self._record(self._waiting.popleft())

    def _receive(self, wait_s: float) -> None:
        reads = self._pool.read(wait_s)
        now, lead, streaming = monotonic(), self._wall_clock_lead, self._streaming
        for connection, (data, stamp) in reads:
            exchange = streaming.get(connection)
            if data and exchange:
                # The kernel's time is free of our own delay. It is of no use if the clock was just set.
                arrived, reply = stamp - lead, exchange.reply
                reply.feed(data, arrived if exchange.sent < arrived < now else now)
                if reply.done:
                    self._finish(connection)
            elif data is not None:
                self._lose(connection)
        # Waking for every chunk of a crowd is costly, and stamped chunks lose nothing by waiting.
        self._may_pause = len(streaming) >= _CROWD > len(reads) > 0 and stamp > 0

    def _lose(self, connection: Connection) -> None:
        if (exchange := self._streaming.get(connection)) is None:
            self._pool.drop(connection)
        elif connection.was_idle and not exchange.reply.begun and not exchange.reconnects:
            # The server closed an idle connection just as we reused it.
            exchange.reconnects = 1
            self._waiting.append(self._streaming.pop(connection))
            self._pool.drop(connection)
            self._pool.open_another()
        else:
            exchange.reply.closed()
            self._finish(connection)

    def _finish(self, connection: Connection) -> None:
        exchange = self._streaming.pop(connection)
        # After an early reply, the server would take the next request for the rest of this one.
        if exchange.reply.keep_alive and not connection.unsent:
            self._pool.keep(connection)
        else:
            self._pool.drop(connection)
        self._record(exchange)

    def _record(self, exchange: Exchange) -> None:
        if times := exchange.reply.times:
            self._progress = max(self._progress, times[-1])
        exchange.reply.release()
        self._share.exchanges.append(exchange)

    def _has_stalled(self, now: float) -> bool:
        """A queued or preempted request may wait long, so any stream's token counts as progress."""
        if not self._in_flight or now - self._progress <= self._stall_s:
            return False
        replies = (exchange.reply for exchange in self._streaming.values())
        self._progress = max([self._progress, *(reply.times[-1] for reply in replies if reply.times)])
        return now - self._progress > self._stall_s

    def _give_up(self) -> None:
        for exchange in (*self._streaming.values(), *self._waiting):
            exchange.reply.fail("stalled", f"No stream had a token for {self._stall_s:g} s.")
            self._record(exchange)


def _wall_clock_lead() -> float:
    """Being preempted between the two readings can only make the difference smaller."""
    return max(time() - monotonic() for _ in range(3))
