"""The source for a point that has no fixed count. Another process makes its requests and ends it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from math import inf, isnan
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from msgspec.structs import astuple
from numpy.typing import ArrayLike, NDArray

from sweep.load.sources.base import ClientProcess, Request, RequestEnd
from sweep.load.sources.spool import OPEN_LOOP_IN_FLIGHT, RequestList, Spool, SpooledRequest

if TYPE_CHECKING:  # a client process imports this module, and has no other use for the model
    from sweep.model import Load

_REPORT_EVERY = 0.002  # of the time so far, so that a long point's reports stay few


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

    requests: SharedRows  # the fields of `SpooledRequest`
    orders: SharedRows  # the time to stop, and the number of requests; the lowest of each holds
    progress: SharedRows  # rank, the fields of `settling.TokenCounts`, and the requests sent
    ends: SharedRows  # the fields of `settling.EndedRequests`
    gaps: SharedRows  # see `settling.Progress`

    @classmethod
    def create(cls) -> "Channels":
        return cls(*map(SharedRows, (8, 2, 6, 7, 2)))

    def close(self) -> None:
        for rows in self:
            rows.close()


class RequestFeed(RequestList):
    """Sends the requests that it is offered until it is told to stop, and reports how they progress.

    It must run in a process of its own, whose copy of the channels it closes.
    """

    def __init__(self, channels: Channels, spool: Spool, load: "Load") -> None:
        super().__init__(spool, (), load.concurrency, load.settings.max_failed_fraction)
        self._channels, self._is_open_loop, self._steady = channels, load.is_open_loop, load.is_steady
        self._reports_gaps = any("_itl_" in metric for metric, _ in load.limits)
        self._in_flight: dict[int, tuple[int, float]] = {}  # each one's position and start
        self._ended: list[tuple[float, ...]] = []  # since the last report
        self._output_tokens = self._input_tokens = self._sent = self._position = 0
        self._report_at_s = 0.0

    def offer(self, requests: Iterable[SpooledRequest]) -> None:
        """Is called in the process that feeds it. A `due_s` of None is stored as NaN."""
        self._channels.requests.add(list(map(astuple, requests)))

    def _fetch(self, position: int) -> SpooledRequest | None:
        if not (row := self._channels.requests.row(position)):
            return None
        self._position, due_s = position, row.pop(4)
        index, chat, inputs, outputs, *rest = map(int, row)
        return SpooledRequest(index, bool(chat), inputs, outputs, None if isnan(due_s) else due_s, *rest)

    @contextmanager
    def start(self, process: ClientProcess) -> Iterator[None]:
        self._read_orders()
        with closing(self._channels), super().start(process):
            yield
            if self._steady:  # once one process has ended, the load is no longer the one asked for
                self._channels.orders.add([(0, inf)])

    def next_request(self, now_s: float) -> Request | float:
        request = super().next_request(now_s)
        if isinstance(request, Request):
            start_s = now_s if request.due_s is None else request.due_s
            self._in_flight[request.index] = (self._position, start_s)
            self._sent += 1
        return request

    def on_end(self, request: Request, end: RequestEnd) -> None:
        position, start_s = self._in_flight.pop(request.index)
        tokens, times = end.output_tokens or len(end.chunk_times_s), end.chunk_times_s or [end.at_s]
        inputs = _input_size(request) if tokens else 0
        self._output_tokens += tokens
        self._input_tokens += inputs
        self._ended.append((end.ok, position, start_s, times[0], times[-1], inputs, tokens))
        if self._reports_gaps and end.ok:
            # A slow step delays every stream at once, so only one gap in this many is a new sample.
            stride = self._concurrency or OPEN_LOOP_IN_FLIGHT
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
