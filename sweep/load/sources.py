"""Where the load generator gets its requests: the interface, and the closed and the open loop.

Every time here is in seconds since sending began, on a clock that all client processes share.
"""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from math import inf, isnan
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import ArrayLike, NDArray

from sweep.core.errors import Failure, Status

OPEN_LOOP_IN_FLIGHT = 64
_RETRY_S = 0.001

if TYPE_CHECKING:  # a client process imports this module, and has no other use for the model
    from sweep.model import Load

_REPORT_EVERY = 0.002  # of the time so far, so that a long point's reports stay few


class Request(Struct, frozen=True, gc=False):
    """Describes one request. Its body can be large, so it stays with the source until it is sent."""

    index: int  # unique within a point; it orders the request table
    chat: bool  # whether it goes to the chat route
    input_tokens: int  # 0 if only the server can count them
    max_tokens: int
    due_s: float | None = None  # latency counts from this time, or from sending if it is None
    replies: int = 1  # the API's `n`; each may have `max_tokens`

    def fits(self, context: int | None) -> bool:
        return context is None or self.input_tokens + self.max_tokens <= context


class RequestEnd(NamedTuple):
    """How a request ended."""

    ok: bool
    at_s: float
    output_tokens: int  # the server's count, or 0 if it gave none
    chunk_times_s: Sequence[float]
    input_tokens: int = 0  # as `output_tokens`
    error: str | None = None


class ClientProcess(NamedTuple):
    """One of the processes that send a point's requests. Each runs its own copy of the source.

    `tickets` counts up from 0 and gives each number to only one process. The copies divide their
    work by drawing from it: the copy that draws 7 sends request 7, or plays session 7.
    """

    rank: int
    processes: int
    tickets: Iterator[int]

    def part_of(self, total: int) -> int:
        """Divides `total` evenly. For example, two processes get 3 and 2 of 5 users."""
        return len(range(self.rank, total, self.processes))


class RequestSource(ABC):
    """Gives the load generator each request when it is due, and hears when one ends.

    Its methods are called from the loop that times every stream, so none of them may block. It is
    pickled if there are several client processes, so it opens files and starts threads in `start`.
    """

    max_in_flight = 65_536  # while this many are in flight in one process, it is not asked for more
    expected_in_flight = 1  # the generator gets ready for this many before the clock starts
    planned_requests = 0  # over all processes, if that is known
    max_failed_fraction = 1.0  # the generator stops sending once more than this must fail

    def start(self, process: ClientProcess) -> AbstractContextManager[object]:
        """Is called before the clock starts. The context that it returns is held until sending is over."""
        return nullcontext()

    @abstractmethod
    def next_request(self, now_s: float) -> Request | float:
        """Returns a request that is due now, or else the time at which the next one will be.

        Infinity means that there is nothing to send unless a request ends. The generator stops when
        it gets that answer with no request in flight. It may ask again before the time it was given.
        """

    @abstractmethod
    def body(self, request: Request) -> bytes:
        """Returns the JSON to send. It is asked for again if the request needs a new connection."""

    def headers(self, request: Request) -> bytes:
        """Returns any header lines of this request's own, each ending in CRLF."""
        return b""

    def on_end(self, request: Request, end: RequestEnd) -> None:  # noqa: B027 - listening is optional
        """Is called once for each request, whether it succeeded or failed."""

    def expects(self, end: RequestEnd) -> bool:
        """Whether this is a refusal that belongs to the workload, and so is no reason to give up."""
        return False

    def on_tick(self, now_s: float, streams: Iterable[tuple[Request, int]]) -> None:  # noqa: B027
        """Is called about 50 times a second, with each request in flight and its output tokens so far."""


class RequestSpec(NamedTuple):
    """What a request asks for, before it is encoded."""

    content: dict[str, Any]  # "prompt" or "messages", and any other fields; one that is None is left out
    input_tokens: int  # 0 if only the server can count them
    max_tokens: int


class SpooledRequest(Request, frozen=True, gc=False):
    start: int = 0  # of its body, in the spool
    end: int = 0


class Spool:
    """A temporary file of requests' bodies. It keeps memory flat. Other processes open it as `path`."""

    def __init__(self, encode: Callable[[RequestSpec], bytes]) -> None:
        self._encode, self._file = encode, tempfile.TemporaryFile()  # noqa: SIM115 - it lives until close()
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"

    def add(
        self, specs: Iterable[RequestSpec], due_times_s: Iterator[float] | None = None, first_index: int = 0
    ) -> list[SpooledRequest]:
        requests, end = [], self._file.tell()
        try:
            for index, spec in enumerate(specs, first_index):
                start, end = end, end + self._file.write(self._encode(spec))
                content, inputs, outputs = spec
                chat, replies = "messages" in content, content.get("n") or 1
                due_s = next(due_times_s) if due_times_s else None
                requests.append(SpooledRequest(index, chat, inputs, outputs, due_s, replies, start, end))
            self._file.flush()
        except OSError as error:
            message = f"Cannot write the prompts to {tempfile.gettempdir()}: {error}"
            raise Failure(Status.SETUP_FAILED, message) from None
        return requests

    def close(self) -> None:
        self._file.close()


class RequestList(RequestSource):
    """Sends requests from a spool, in order.

    Requests with due times make an open loop. Those without make a closed loop, in which each is
    sent as soon as fewer than `concurrency` are in flight.
    """

    def __init__(
        self,
        spool: Spool,
        requests: Sequence[SpooledRequest],
        concurrency: int | None = 1,
        max_failed_fraction: float = 1,
    ) -> None:
        self._path, self._requests, self._concurrency = spool.path, requests, concurrency
        self.planned_requests, self.max_failed_fraction = len(requests), max_failed_fraction
        self._is_open_loop = bool(requests) and requests[0].due_s is not None
        self._stop_s, self._count = inf, float(len(requests))
        self._ticket: int | None = None  # kept until its request is sent
        self._upcoming: SpooledRequest | None = None

    def start(self, process: ClientProcess) -> AbstractContextManager[object]:
        self._process = process
        if self._concurrency:
            self.max_in_flight = process.part_of(self._concurrency)
        most = OPEN_LOOP_IN_FLIGHT if self._is_open_loop else inf
        self.expected_in_flight = int(min(self.max_in_flight, self._count, most))
        self._bodies = Path(self._path).open("rb")  # noqa: SIM115 - the generator closes it
        return self._bodies

    def next_request(self, now_s: float) -> Request | float:
        if self._ticket is None:
            self._ticket = next(self._process.tickets)
        if now_s >= self._stop_s or self._ticket >= self._count:
            return inf
        request = self._upcoming = self._upcoming or self._fetch(self._ticket)
        if request is None:
            return now_s + _RETRY_S
        if request.due_s is not None and request.due_s > now_s:
            return min(request.due_s, self._stop_s)
        self._ticket = self._upcoming = None
        return request

    def body(self, request: Request) -> bytes:
        assert isinstance(request, SpooledRequest)
        return os.pread(self._bodies.fileno(), request.end - request.start, request.start)

    def _fetch(self, position: int) -> SpooledRequest | None:
        """None if it has not been made yet."""
        return self._requests[position]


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
