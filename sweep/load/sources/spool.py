"""Encodes requests before the clock starts. Their bodies wait on disk, so memory use stays flat."""

import os
from collections.abc import Iterable
from typing import IO, Any

import msgspec

from sweep.load.sources.base import Request
from sweep.load.workloads import RequestSpec
from sweep.model import Load


def encode_request(spec: RequestSpec, load: Load, model: str) -> bytes:
    usage = {"include_usage": True} | ({"continuous_usage_stats": True} if load.running_usage else {})
    usual = {"temperature": 0, "stream_options": usage, "ignore_eos": load.ignore_eos or None}
    body: dict[str, Any] = (
        usual | spec.content | {"model": spec.content.get("model") or model, "stream": True}
    )
    if isinstance(body["stream_options"], dict):
        body["stream_options"] = usage | body["stream_options"]
    # The completions API knows only the older name.
    newer_name = body.pop("max_completion_tokens", None) and "messages" in body
    body["max_completion_tokens" if newer_name else "max_tokens"] = spec.max_tokens
    if isinstance(body.get("min_tokens"), int):  # engines refuse more, and a warm-up may be short
        body["min_tokens"] = min(body["min_tokens"], spec.max_tokens)
    return msgspec.json.encode({key: value for key, value in body.items() if value is not None})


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
        self.path, self.offsets = f"/proc/{os.getpid()}/fd/{file.fileno()}", [file.tell()]
        self.requests: list[Request] = []
        for index, spec in enumerate(specs):
            file.write(encode_request(spec, load, model))
            self.offsets.append(file.tell())
            chat, due_s = "messages" in spec.content, due_times_s[index] if due_times_s else None
            replies = spec.content.get("n") or 1
            self.requests.append(Request(index, chat, spec.input_tokens, spec.max_tokens, due_s, replies))
        file.flush()
