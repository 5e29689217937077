"""The load generator's loop, which sends a source's requests and times their replies from one thread."""

import gc
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from math import inf
from time import monotonic, sleep, thread_time, time

from sweep.core.errors import Status
from sweep.core.target import Target
from sweep.load.pool import Connection, Pool
from sweep.load.reply import StreamedReply
from sweep.load.sources import ClientProcess, Request, RequestEnd, RequestSource
from sweep.load.summary import PAUSE_S, ClientReport, SentRequest

_SPARE_CONNECTIONS = 64  # kept open so that a request with a due time never waits for a handshake
_MAX_SENDS_PER_TURN = 64  # so that a burst of requests does not hold up reading
_TICK_S = 0.02  # how often the loop measures its own lag and looks for a stall
_MANY_STREAMS = 128
_GATHER_S = 0.001

_MIN_FAILURES = 20
_UNREACHABLE_IN_A_ROW = 3
_SERVER_ERRORS_IN_A_ROW, _OUTAGE_S = 5, 15  # as from a gateway whose server has died


class LoadGenerator:
    """Sends one client process's requests. Its times are in seconds since sending began."""

    def __init__(self, target: Target, source: RequestSource, stall_s: float) -> None:
        self._source, self._stall_s = source, stall_s
        self._heads = [target.post_head(route) for route in ("/v1/completions", "/v1/chat/completions")]
        self._pool = Pool(target)
        self._waiting: deque[SentRequest] = deque()  # for a connection
        self._streaming: dict[Connection, SentRequest] = {}
        self._ended: list[SentRequest] = []
        self._ticks_s, self._lags_s = array("d", [0]), array("d", [0])
        self._freed_s: deque[float] = deque()  # when each place that is free again became so
        self._stamp = 0.0  # of the read that ended the last reply
        self._progress_s = 0.0  # when any stream was last known to get a token
        self._may_gather = False

    def run(self, process: ClientProcess, start_clock: Callable[[], float] = monotonic) -> ClientReport:
        """Opens connections, calls `start_clock` for the monotonic time that counts as zero, and sends."""
        with closing(self._pool), self._source.start(process):
            planned = process.part_of(self._source.planned_requests)
            self._count = FailureCount(self._source.max_failed_fraction, planned)
            for _ in range(self._source.expected_in_flight):
                self._pool.open_another()
            self._take_new_connections(wait=True)
            gc.disable()  # a collection would pause every stream
            try:
                self._origin, cpu_s = start_clock(), thread_time()
                self._send_and_receive()
                cpu = (thread_time() - cpu_s) / self._now()
                lags, stamped = (self._ticks_s, self._lags_s), self._stamp > 0
                return ClientReport(self._ended, *lags, cpu, self._origin, stamped, self._count.gave_up)
            finally:
                gc.enable()

    def _now(self) -> float:
        return monotonic() - self._origin

    @property
    def _in_flight(self) -> int:
        return len(self._streaming) + len(self._waiting)

    def _send_and_receive(self) -> None:
        self._read_wall_clock()
        tick = self._now() + _TICK_S
        while (next_due := self._send_what_is_due()) < inf or self._in_flight:
            if self._may_gather and next_due > self._now() + _GATHER_S:
                sleep(_GATHER_S)
            self._receive(wait_s=min(next_due, tick) - self._now())
            if self._pool.opening:
                self._take_new_connections()
            if (now := self._now()) >= tick:
                self._ticks_s.append(now)
                self._lags_s.append(now - tick)
                if now - tick >= PAUSE_S:  # the server is not to blame for that silence
                    self._progress_s += now - tick
                self._read_wall_clock()
                self._source.on_tick(now, self._tokens_so_far())
                tick = now + _TICK_S
                if self._has_stalled(now):
                    self._end_as_stalled()
                    break

    def _tokens_so_far(self) -> Iterator[tuple[Request, int]]:
        for sent in self._streaming.values():
            yield sent.request, sent.reply.output_tokens or len(sent.reply.times)

    def _read_wall_clock(self) -> None:
        """Finds how far the wall clock, by which the kernel dates each read, is ahead of ours.

        Being preempted between the two readings can only shrink the difference, so the largest is kept.
        """
        self._wall_clock_lead = max(time() - self._now() for _ in range(3))

    def _send_what_is_due(self) -> float:
        """Returns when there will be more to send, or infinity if a request has to end first."""
        for _ in range(_MAX_SENDS_PER_TURN):
            if self._in_flight >= self._source.max_in_flight or self._count.gave_up:
                return inf
            request = self._source.next_request(self._now())
            if not isinstance(request, Request):
                return request
            self._dispatch(request)
        return 0

    def _dispatch(self, request: Request) -> None:
        pool, reply, now = self._pool, StreamedReply(request.max_tokens * request.replies), self._now()
        sent = SentRequest(request, reply, now if request.due_s is None else request.due_s, now)
        self._count.sent += 1
        is_first_in_its_place = self._count.sent <= self._source.max_in_flight
        ready_s = sent.start_s if is_first_in_its_place else self._freed_s.popleft()
        sent.held_s = now - max(ready_s, request.due_s or 0)
        if not self._in_flight:
            self._progress_s = now
        if pool.idle:
            self._send(pool.idle.popitem()[0], sent)
        else:
            self._waiting.append(sent)
        room = self._source.max_in_flight - self._in_flight
        spares = 0 if request.due_s is None else min(_SPARE_CONNECTIONS, room)
        if len(pool.idle) + len(pool.opening) < len(self._waiting) + spares:
            pool.open_another()

    def _send(self, connection: Connection, sent: SentRequest) -> None:
        body, headers = self._source.body(sent.request), self._source.headers(sent.request)
        message = b"%b%d\r\n%b\r\n%b" % (self._heads[sent.request.chat], len(body), headers, body)
        self._streaming[connection] = sent
        sent.sent_s = self._now()
        if sent.request.due_s is None and connection.was_idle:
            sent.start_s = sent.sent_s  # the time taken to fetch the body is not the server's
        self._pool.write(connection, message)

    def _take_new_connections(self, wait: bool = False) -> None:
        for opened in self._pool.newly_opened(wait):
            if isinstance(opened, Connection) and self._waiting:
                self._send(opened, self._waiting.popleft())
            elif isinstance(opened, Connection):
                self._pool.keep(opened)
            elif len(self._waiting) > len(self._pool.opening):  # otherwise only a spare has failed
                self._waiting[0].reply.fail("unreachable", opened)
                self._record(self._waiting.popleft(), self._now())

    def _receive(self, wait_s: float) -> None:
        reads = self._pool.read(wait_s)
        now, lead, streaming = self._now(), self._wall_clock_lead, self._streaming
        for connection, (data, stamp) in reads:
            sent = streaming.get(connection)
            if data and sent:
                # The kernel's timestamp leaves out our own delay, but is wrong if the clock was just set.
                arrived, reply = stamp - lead, sent.reply
                reply.feed(data, arrived if sent.sent_s < arrived < now else now)
                if reply.done:
                    self._stamp = stamp
                    self._finish(connection, arrived if sent.sent_s < arrived < now else now)
            elif data is not None:
                self._lose(connection)
        # Waking for every chunk of many streams is costly, and a timestamped chunk can wait unharmed.
        self._may_gather = len(streaming) >= _MANY_STREAMS > len(reads) > 0 and stamp > 0

    def _lose(self, connection: Connection) -> None:
        if (sent := self._streaming.get(connection)) is None:
            self._pool.drop(connection)
        elif connection.was_idle and not sent.reply.begun and not sent.reconnects:
            # The server closed an idle connection just as we reused it.
            sent.reconnects = 1
            self._waiting.append(self._streaming.pop(connection))
            self._pool.drop(connection)
            self._pool.open_another()
        else:
            sent.reply.closed()
            self._finish(connection, self._now())

    def _finish(self, connection: Connection, ended_s: float) -> None:
        sent = self._streaming.pop(connection)
        # If the server replied before it had the whole request, it would read the next one as the rest.
        if sent.reply.keep_alive and not connection.unsent:
            self._pool.keep(connection)
        else:
            self._pool.drop(connection)
        self._record(sent, ended_s)

    def _record(self, sent: SentRequest, ended_s: float) -> None:
        reply = sent.reply
        self._freed_s.append(ended_s)
        if reply.times:
            self._progress_s = max(self._progress_s, reply.times[-1])
        reply.release()
        self._ended.append(sent)
        ok, inputs = reply.status == "ok", reply.input_tokens or 0
        end = RequestEnd(ok, self._now(), reply.output_tokens, reply.times, inputs, reply.error)
        self._source.on_end(sent.request, end)
        if not self._source.expects(end):
            self._count.add(reply.status, ended_s)

    def _has_stalled(self, now: float) -> bool:
        """A queued or preempted request may wait a long time, so a token on any stream is progress."""
        if not self._in_flight or now - self._progress_s <= self._stall_s:
            return False
        replies = (sent.reply for sent in self._streaming.values())
        self._progress_s = max([self._progress_s, *(reply.times[-1] for reply in replies if reply.times)])
        return now - self._progress_s > self._stall_s

    def _end_as_stalled(self) -> None:
        for sent in (*self._streaming.values(), *self._waiting):
            sent.reply.fail("stalled", f"No request received a token for {self._stall_s:g} s.")
            self._record(sent, self._now())


class FailureCount:
    """Stops a client process once its requests fail so often that the point cannot pass.

    `planned` is how many it will send, or 0 if nobody knows.
    """

    def __init__(self, max_failed_fraction: float, planned: int) -> None:
        self._max_failed_fraction, self._planned = max_failed_fraction, planned
        self.sent = self._failed = self._unreachable = 0
        self._server_errors_s: list[float] = []  # when each one in a row came
        self.gave_up: Status | None = None

    def add(self, status: str, at_s: float) -> None:
        """Hears how a request ended."""
        self._failed += status != Status.OK
        self._unreachable = self._unreachable + 1 if status == Status.UNREACHABLE else 0
        errors_s = self._server_errors_s
        if status.startswith("http_5") and self._max_failed_fraction < 1:
            errors_s.append(at_s)
        else:
            errors_s.clear()
        is_down = len(errors_s) >= _SERVER_ERRORS_IN_A_ROW and at_s - errors_s[0] >= _OUTAGE_S
        # Twice those sent, so that the requests still in flight could not make up for the failures.
        allowed = self._max_failed_fraction * max(2 * self.sent, self._planned)
        if self._unreachable >= _UNREACHABLE_IN_A_ROW:
            self.gave_up = Status.UNREACHABLE
        elif is_down or self._failed > max(allowed, _MIN_FAILURES):
            self.gave_up = self.gave_up or Status.REQUESTS_FAILED
