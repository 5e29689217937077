"""The source for a point that has no fixed count. Another process makes its requests and ends it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from math import inf, isnan, nan
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sweep.load.sources.base import ClientProcess, Request, RequestEnd, RequestSource
from sweep.load.sources.spool import OPEN_LOOP_IN_FLIGHT

if TYPE_CHECKING:  # a client process imports this module, and has no other use for the model
    from sweep.model import Load

SpooledRequest = tuple[Request, tuple[int, int]]  # and where its body starts and ends in the spool

_RETRY_S = 0.001
_REPORT_EVERY = 0.002  # of the time so far, so that a long point's reports stay few


def gap_stride(concurrency: int | None) -> int:
    """A slow step delays every stream at once, so only one gap in this many counts as a new sample."""
    return concurrency or OPEN_LOOP_IN_FLIGHT


class SharedRows:
    """A table of numbers in memory. Any process may add rows, and each sees them in the same order."""

    def __init__(self, width: int, path: str | None = None) -> None:
        self._width, self._seen = width, np.empty((0, width))
        if path:
            self._fd = os.open(path, os.O_RDWR | os.O_APPEND)
        else:
            memory = os.memfd_create("sweep-rows")
            self._fd = os.open(f"/proc/self/fd/{memory}", os.O_RDWR | os.O_APPEND)
            os.close(memory)

    def __reduce__(self) -> tuple[type[Self], tuple[int, str]]:
        return type(self), (self._width, f"/proc/{os.getpid()}/fd/{self._fd}")

    def add(self, rows: ArrayLike) -> None:
        os.write(self._fd, np.asarray(rows, dtype=np.float64).tobytes())

    def row(self, index: int) -> list[float] | None:
        """Returns None if that row has not been added yet."""
        rows: list[list[float]] = self._read(index, 1).tolist()
        return rows[0] if rows else None

    def so_far(self) -> NDArray[np.float64]:
        if new := os.fstat(self._fd).st_size // (8 * self._width) - len(self._seen):
            self._seen = np.concatenate([self._seen, self._read(len(self._seen), new)])
        return self._seen

    def close(self) -> None:
        os.close(self._fd)

    def _read(self, first: int, count: int) -> NDArray[np.float64]:
        size = 8 * self._width
        data = os.pread(self._fd, count * size, first * size)
        return np.frombuffer(data, count=len(data) // size * self._width).reshape(-1, self._width)


class Channels(NamedTuple):
    """What the copies of a `RequestFeed` share with the process that feeds them."""

    requests: SharedRows  # see `offer`
    orders: SharedRows  # the time to stop, and the number of requests; the lowest of each holds
    progress: SharedRows  # rank, the fields of `settling.TokenCounts`, and the requests sent
    ends: SharedRows  # the fields of `settling.EndedRequests`
    gaps: SharedRows  # see `settling.Progress`

    @classmethod
    def create(cls) -> "Channels":
        return cls(*map(SharedRows, (8, 2, 6, 7, 2)))

    def offer(self, requests: Iterable[SpooledRequest]) -> None:
        rows = []
        for one, place in requests:
            due_s = nan if one.due_s is None else one.due_s
            rows.append((due_s, one.index, one.chat, one.input_tokens, one.max_tokens, one.replies, *place))
        self.requests.add(rows)

    def fetch(self, position: int) -> SpooledRequest | None:
        if not (row := self.requests.row(position)):
            return None
        index, chat, inputs, outputs, replies, start, end = map(int, row[1:])
        due_s = None if isnan(row[0]) else row[0]
        return Request(index, bool(chat), inputs, outputs, due_s, replies), (start, end)

    def close(self) -> None:
        for rows in self:
            rows.close()


class RequestFeed(RequestSource):
    """Sends requests as `RequestList` does, until it is told to stop, and reports how they progress.

    It must run in a process of its own, whose copy of the channels it closes.
    """

    def __init__(self, channels: Channels, bodies_path: str, load: "Load") -> None:
        self._channels, self._bodies_path, self._concurrency = channels, bodies_path, load.concurrency
        self._open_loop, self._steady = load.is_open_loop, load.is_steady
        self._reports_gaps = any("_itl_" in metric for metric, _ in load.limits)
        self.max_failed_fraction = load.settings.max_failed_fraction
        self._ticket: int | None = None  # kept until its request is sent
        self._upcoming: SpooledRequest | None = None
        self._in_flight: dict[int, tuple[int, float, int, int]] = {}  # position, start, and body's place
        self._ended: list[tuple[float, ...]] = []  # since the last report
        self._output_tokens = self._input_tokens = self._sent = 0
        self._report_at_s = 0.0

    @contextmanager
    def start(self, process: ClientProcess) -> Iterator[None]:
        self._process = process
        self._read_orders()
        if self._concurrency:
            self.max_in_flight = process.part_of(self._concurrency)
        self.expected_in_flight = min(self.max_in_flight, OPEN_LOOP_IN_FLIGHT if self._open_loop else 2**16)
        with closing(self._channels), Path(self._bodies_path).open("rb") as self._bodies:
            yield
            if self._steady:  # once one process has ended, the load is no longer the one asked for
                self._channels.orders.add([(0, inf)])

    def next_request(self, now_s: float) -> Request | float:
        if self._ticket is None:
            self._ticket = next(self._process.tickets)
        if now_s >= self._stop_s or self._ticket >= self._count:
            return inf
        self._upcoming = self._upcoming or self._channels.fetch(self._ticket)
        if self._upcoming is None:
            return now_s + _RETRY_S
        request, place = self._upcoming
        if request.due_s is not None and request.due_s > now_s:
            return min(request.due_s, self._stop_s)
        start_s = now_s if request.due_s is None else request.due_s
        self._in_flight[request.index] = (self._ticket, start_s, *place)
        self._ticket = self._upcoming = None
        self._sent += 1
        return request

    def body(self, request: Request) -> bytes:
        _, _, start, end = self._in_flight[request.index]
        return os.pread(self._bodies.fileno(), end - start, start)

    def on_end(self, request: Request, end: RequestEnd) -> None:
        position, start_s, _, _ = self._in_flight.pop(request.index)
        tokens, times = end.output_tokens or len(end.chunk_times_s), end.chunk_times_s or [end.at_s]
        inputs = _input_size(request) if tokens else 0
        self._output_tokens += tokens
        self._input_tokens += inputs
        self._ended.append((end.ok, position, start_s, times[0], times[-1], inputs, tokens))
        if self._reports_gaps and end.ok:
            stride = gap_stride(self._concurrency)
            self._channels.gaps.add(np.column_stack([times[1:], np.diff(times)])[position % stride :: stride])

    def on_tick(self, now_s: float, streams: Iterable[tuple[Request, int]]) -> None:
        if now_s < self._report_at_s:
            return
        self._report_at_s = now_s * (1 + _REPORT_EVERY)
        outputs, inputs, waiting = self._output_tokens, self._input_tokens, 0
        for request, tokens in streams:
            if tokens:
                outputs += tokens
                inputs += _input_size(request)
            else:
                waiting += 1
        if self._ended:
            self._channels.ends.add(self._ended)
            self._ended = []
        self._channels.progress.add([(self._process.rank, now_s, outputs, inputs, waiting, self._sent)])
        self._read_orders()

    def _read_orders(self) -> None:
        self._stop_s, self._count = self._channels.orders.so_far().min(axis=0, initial=inf).tolist()


def _input_size(request: Request) -> int:
    """Prompts that only the server can count are all taken to be of one size."""
    return request.input_tokens or 1
