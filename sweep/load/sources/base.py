"""What a request source and the load generator say to each other.

Every time here is in seconds since sending began, on a clock that all client processes share.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from msgspec import Struct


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
