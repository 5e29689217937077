"""Parses server-sent events, and decodes the parts of an OpenAI-style chunk that a measurement needs."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

MAX_EVENT_BYTES = 16 * 2**20


class Delta(Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Any] | None = None


class Choice(Struct, gc=False):
    text: str | None = None
    delta: Delta | None = None
    finish_reason: str | None = None


class PromptDetails(Struct, gc=False):
    cached_tokens: int | None = None


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None


class Chunk(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: str | None = None


decode_chunk = msgspec.json.Decoder(Chunk).decode
NOT_A_CHUNK = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class EventTooLarge(Exception):
    """An event is longer than MAX_EVENT_BYTES."""


class EventSplitter:
    """Reassembles events from reads that may end anywhere, with any of the three line endings."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()
        self._is_error = False
        self._after_cr = False

    @property
    def mid_event(self) -> bool:
        return bool(self._line or self._data or self._is_error or self._after_cr)

    def feed(self, received: bytes) -> Iterator[tuple[bytes, bool]]:
        """Yields the data of each event that is now complete, and whether it is labelled as an error."""
        if self._after_cr:
            received = received.removeprefix(b"\n")
        self._after_cr = received.endswith(b"\r")
        for piece in received.splitlines(keepends=True):
            self._line += piece
            if len(self._line) + len(self._data) > MAX_EVENT_BYTES:
                raise EventTooLarge
            if not piece.endswith((b"\n", b"\r")):
                return
            line, self._line = bytes(self._line).rstrip(b"\r\n").removeprefix(b"\xef\xbb\xbf"), bytearray()
            name, _, value = line.partition(b":")
            if name in (b"data", b"error"):  # llama.cpp has an `error` field of its own
                self._data += value + b"\n"
            if name == b"error" or (name == b"event" and value.strip() == b"error"):
                self._is_error = True
            if not line:
                data, is_error = bytes(self._data.strip()), self._is_error
                self._data, self._is_error = bytearray(), False
                if data or is_error:
                    yield data, is_error


def error_message(body: bytes) -> str:
    """Finds the message in an error reply. vLLM nests it under `error`, and SGLang does not."""
    try:
        content = msgspec.json.decode(body)
        inner = content.get("error") or content
        text = str(inner.get("message", inner) if isinstance(inner, dict) else inner)
    except (*NOT_A_CHUNK, AttributeError):
        text = body.decode(errors="replace")
    return " ".join(text[:1000].split())[:500]
