"""The closed and the open loop, over encoded requests. Their bodies wait on disk, so memory stays flat."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from sweep.core.errors import Failure
from sweep.core.status import Status
from sweep.load.sources.base import ClientProcess, Request, RequestSource

OPEN_LOOP_IN_FLIGHT = 64
_RETRY_S = 0.001


class RequestSpec(NamedTuple):
    """What a request asks for, before it is encoded."""

    content: dict[str, Any]  # "prompt" or "messages", and any other fields; one that is None is left out
    input_tokens: int  # 0 if only the server can count them
    max_tokens: int


class SpooledRequest(Request, frozen=True, gc=False):
    start: int = 0  # of its body, in the spool
    end: int = 0


class Spool:
    """A temporary file of requests' bodies. It has no name, so other processes open it as `path`."""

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
