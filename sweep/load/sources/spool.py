"""The source for requests that are all known in advance. Their bodies wait on disk, so memory stays flat."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from math import inf
from pathlib import Path
from typing import IO, Any, NamedTuple

from sweep.core.errors import Failure
from sweep.core.status import Status
from sweep.load.sources.base import ClientProcess, Request, RequestSource

OPEN_LOOP_IN_FLIGHT = 64


class RequestSpec(NamedTuple):
    """What a request asks for, before it is encoded."""

    content: dict[str, Any]  # "prompt" or "messages", and any other fields; one that is None is left out
    input_tokens: int  # 0 if only the server can count them
    max_tokens: int


Encode = Callable[[RequestSpec], bytes]


class Spool:
    """Requests whose bodies have been appended to `file`, which is a temporary file with no name.

    Other processes open it as `path`. The body of request i runs from `offsets[i]` to `offsets[i + 1]`.
    """

    def __init__(
        self,
        file: IO[bytes],
        specs: Iterable[RequestSpec],
        encode: Encode,
        due_times_s: Iterator[float] | None = None,
    ) -> None:
        self.path, self.offsets = f"/proc/{os.getpid()}/fd/{file.fileno()}", [file.tell()]
        self.requests: list[Request] = []
        try:
            for index, spec in enumerate(specs):
                file.write(encode(spec))
                self.offsets.append(file.tell())
                chat, replies = "messages" in spec.content, spec.content.get("n") or 1
                due_s = next(due_times_s) if due_times_s else None
                self.requests.append(Request(index, chat, spec.input_tokens, spec.max_tokens, due_s, replies))
            file.flush()
        except OSError as error:
            message = f"Cannot write the prompts to {tempfile.gettempdir()}: {error}"
            raise Failure(Status.SETUP_FAILED, message) from None


class RequestList(RequestSource):
    """Sends a spool's requests in order, leaving out those that are longer than `context`.

    Requests with due times make an open loop. Those without make a closed loop, in which each is
    sent as soon as fewer than `concurrency` are in flight.
    """

    def __init__(
        self,
        spool: Spool,
        concurrency: int | None,
        context: int | None = None,
        max_failed_fraction: float = 1,
    ) -> None:
        self._spool, self._concurrency = spool, concurrency
        self._requests = [request for request in spool.requests if request.fits(context)]
        self.planned_requests, self.max_failed_fraction = len(self._requests), max_failed_fraction

    def start(self, process: ClientProcess) -> IO[bytes]:
        if self._concurrency:
            self.max_in_flight = process.part_of(self._concurrency)
        self.expected_in_flight = min(self.max_in_flight, len(self._requests))
        if self._spool.requests[0].due_s is not None:
            self.expected_in_flight = min(self.expected_in_flight, OPEN_LOOP_IN_FLIGHT)
        self._tickets = process.tickets
        self._ticket: int | None = None  # kept until its request is due
        self._file = Path(self._spool.path).open("rb")  # noqa: SIM115 - the generator closes it
        return self._file

    def next_request(self, now_s: float) -> Request | float:
        if self._ticket is None:
            self._ticket = next(self._tickets)
        if self._ticket >= len(self._requests):
            return inf
        request = self._requests[self._ticket]
        if request.due_s is not None and request.due_s > now_s:
            return request.due_s
        self._ticket = None
        return request

    def body(self, request: Request) -> bytes:
        start, end = self._spool.offsets[request.index : request.index + 2]
        return os.pread(self._file.fileno(), end - start, start)
