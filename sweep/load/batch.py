"""Requests, encoded before any clock starts. The bodies wait on disk, so memory stays flat."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from sweep.load.workloads import Request
from sweep.plan.values import Load


class Entry(NamedTuple):
    offset: int
    size: int
    chat: bool
    input_tokens: int
    max_tokens: int


@dataclass(frozen=True)
class Batch:
    path: str
    entries: list[Entry]
    due_s: list[float] | None = None  # None in a closed loop

    @classmethod
    def write(
        cls,
        spool: IO[bytes],
        requests: Iterable[Request],
        load: Load,
        model: str,
        schedule: NDArray[np.float64] | None = None,
    ) -> "Batch":
        """Appends to `spool`, a temporary file with no name, which other processes reach through /proc."""
        usage = {"include_usage": True} | ({"continuous_usage_stats": True} if load.running_usage else {})
        common = {"model": model, "temperature": 0, "stream": True, "stream_options": usage}
        common |= {"ignore_eos": True} if load.ignore_eos else {}
        entries = []
        for request in requests:
            body = msgspec.json.encode({**common, "max_tokens": request.max_tokens, **request.content})
            chat = "messages" in request.content
            entries.append(Entry(spool.tell(), len(body), chat, request.input_tokens, request.max_tokens))
            spool.write(body)
        spool.flush()
        return cls(
            f"/proc/{os.getpid()}/fd/{spool.fileno()}",
            entries,
            None if schedule is None else schedule.tolist(),
        )

    def fitting(self, context: int | None) -> list[int]:
        """The indexes of the requests that the server's context can hold."""
        return [
            index
            for index, entry in enumerate(self.entries)
            if context is None or entry.input_tokens + entry.max_tokens <= context
        ]
