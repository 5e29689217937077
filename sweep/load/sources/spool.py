"""Encodes requests before the clock starts. Their bodies wait on disk, so memory use stays flat."""

import os
from collections.abc import Iterable
from typing import IO

import msgspec

from sweep.load.sources.base import Request
from sweep.load.workloads import RequestSpec
from sweep.plan.values import Load


class Spool:
    """Requests whose bodies have been appended to `file`, which is a temporary file with no name.

    Other processes open it as `path`. The body of request i runs from `offsets[i]` to `offsets[i + 1]`.
    """

    def __init__(
        self,
        file: IO[bytes],
        specs: Iterable[RequestSpec],
        load: Load,
        model: str,
        due_times_s: list[float] | None = None,
    ) -> None:
        usage = {"include_usage": True} | ({"continuous_usage_stats": True} if load.running_usage else {})
        common = {"model": model, "temperature": 0, "stream": True, "stream_options": usage}
        common |= {"ignore_eos": True} if load.ignore_eos else {}
        self.path, self.offsets = f"/proc/{os.getpid()}/fd/{file.fileno()}", [file.tell()]
        self.requests: list[Request] = []
        for index, spec in enumerate(specs):
            file.write(msgspec.json.encode({**common, "max_tokens": spec.max_tokens, **spec.content}))
            self.offsets.append(file.tell())
            chat, due_s = "messages" in spec.content, due_times_s[index] if due_times_s else None
            self.requests.append(Request(index, chat, spec.input_tokens, spec.max_tokens, due_s))
        file.flush()
