"""Decodes one request's reply as it arrives. This code runs for every chunk, so it must stay fast."""

from array import array
from collections.abc import Iterator
from typing import Any

import httptools
import msgspec
from msgspec import Struct

from sweep.core.target import HOW_TO_SEND_A_KEY

MAX_EVENT_BYTES = 16 * 2**20

_GAVE_UP = frozenset({"abort", "aborted", "error", "cancelled", "timeout"})
_MAX_ERROR_BYTES = 65_536
_MAX_BYTES_PER_TOKEN = 4096  # far more than any engine sends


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


class StreamedReply:
    """A reply that is being read. Call `feed` with each read from the socket until `done` is true.

    `status` is then "ok" or the kind of failure. The `on_*` methods are callbacks for httptools.
    """

    __slots__ = (
        "_budget", "_error_body", "_is_event_stream", "_mid_event", "_now", "_parser", "_saw_done",
        "_splitter", "begun", "cached_tokens", "done", "error", "finish_reason", "finished_at",
        "first_chunk_tokens", "input_tokens", "keep_alive", "max_tokens", "output_tokens", "status", "text",
        "times",
    )  # fmt: skip

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.times = array("d")  # when each chunk that carried tokens arrived
        self.text = bytearray()  # kept only until the server gives a count
        self.input_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.output_tokens = 0
        self.first_chunk_tokens: int | None = None
        self.finish_reason: str | None = None
        self.finished_at = 0.0
        self.status = "ok"
        self.error: str | None = None
        self.begun = self.done = self.keep_alive = False
        self._parser = httptools.HttpResponseParser(self)
        self._splitter = EventSplitter()
        self._budget = 2 * MAX_EVENT_BYTES + _MAX_BYTES_PER_TOKEN * max_tokens
        self._error_body: bytearray | None = None
        self._is_event_stream = self._mid_event = self._saw_done = False
        self._now = 0.0

    def feed(self, data: bytes, now: float) -> None:
        self._now = now
        self._budget -= len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            raise error.__context__ or error from None  # such as Ctrl-C, which is not the server's fault
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.keep_alive = False
            self.fail("bad_reply", f"The reply is not valid HTTP: {error}")
        if self._budget < 0 or len(self.times) > 2 * self.max_tokens + 64:
            self.fail("endless_stream", f"The stream ran far past the {self.max_tokens} tokens asked for.")

    def closed(self) -> None:
        """Notes that the connection has closed. That is the normal end of a reply with no stated length."""
        if self._error_body is not None or self._saw_done:
            self.on_message_complete()
        self.fail("cut_off", "The connection closed before the stream ended.")
        self.keep_alive = False

    def fail(self, status: str, error: str) -> None:
        if not self.done:
            self.status, self.error, self.done = status, error, True

    def release(self) -> None:
        """Breaks the reference cycle with the parser, because garbage collection is off during a point."""
        del self._parser, self._splitter, self._error_body
        if self.output_tokens or self.status != "ok":
            self.text.clear()

    def on_message_begin(self) -> None:
        self.begun = True

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-type":
            self._is_event_stream = value.lower().startswith(b"text/event-stream")

    def on_headers_complete(self) -> None:
        code = self._parser.get_status_code()
        if code > 200 or (code == 200 and not self._is_event_stream):
            self._error_body = bytearray()
            self._mid_event = True  # keeps on_body off its fast path

    def on_body(self, body: bytes) -> None:
        # Engines write one whole event at a time, which needs no splitting.
        if not self._mid_event and body[-2:] == b"\n\n" and body[:6] == b"data: ":
            if body == b"data: [DONE]\n\n":
                self._saw_done = True
                return None
            try:
                chunk = decode_chunk(body[6:])
            except NOT_A_CHUNK:
                pass
            else:
                return self._take(chunk, body)
        if self._error_body is None:
            return self._split(body)
        self._error_body += body
        if len(self._error_body) > _MAX_ERROR_BYTES:
            self._fail_by_status(self._error_body)
        return None

    def on_message_complete(self) -> None:
        if self._parser.get_status_code() < 200:  # an interim reply, with the real one to follow
            return
        if self._error_body is not None:
            self._fail_by_status(self._error_body)
        elif self._mid_event:
            self._split(b"\n\n", at_end=True)
        if not self._saw_done and self.finish_reason is None:
            self.fail("cut_off", "The stream ended with no finish reason and no [DONE].")
        if not self.times:
            self.fail("no_tokens", "The stream ended with no tokens.")
        self.done = True
        self.keep_alive = self._parser.should_keep_alive()

    def _split(self, body: bytes, at_end: bool = False) -> None:
        try:
            for data, is_error in self._splitter.feed(body):
                if is_error:
                    self.fail("engine_error", error_message(data))
                elif data == b"[DONE]":
                    self._saw_done = True
                else:
                    self._take(decode_chunk(data), data)
        except EventTooLarge:
            self.fail("event_too_large", f"An event is larger than {MAX_EVENT_BYTES >> 20} MiB.")
        except NOT_A_CHUNK as error:
            self.fail("cut_off" if at_end else "bad_reply", f"An event is not a completion chunk: {error}")
        self._mid_event = self._splitter.mid_event

    def _take(self, chunk: Chunk, raw: bytes) -> None:
        if chunk.error or chunk.object == "error":
            return self.fail("engine_error", error_message(raw.removeprefix(b"data: ")))
        usage, counted = chunk.usage, 0
        if usage is not None:
            self.input_tokens = usage.prompt_tokens or self.input_tokens
            if (total := usage.completion_tokens) and total > self.output_tokens:
                counted, self.output_tokens = total - self.output_tokens, total
        if not chunk.choices:
            if usage and usage.prompt_tokens_details:
                self.cached_tokens = usage.prompt_tokens_details.cached_tokens or 0
            return None
        choice = chunk.choices[0]
        text = choice.text
        if (delta := choice.delta) is not None:
            text = delta.content or delta.reasoning_content or delta.reasoning
            if delta.tool_calls:
                text = text or " "
        # A token may have no text. Only the server's running count tells it apart from an empty chunk.
        if text or (counted and (choice.finish_reason is None or not self.times)):
            if not self.times:
                self.first_chunk_tokens = counted or None
            self.times.append(self._now)
            if text and not counted:
                self.text += text.encode()
        if choice.finish_reason:
            self.finish_reason, self.finished_at = choice.finish_reason, self._now
            if choice.finish_reason in _GAVE_UP:
                self.fail("engine_error", f"The engine gave up: finish_reason is '{choice.finish_reason}'.")
        return None

    def _fail_by_status(self, body: bytearray) -> None:
        code, message = self._parser.get_status_code(), error_message(bytes(body))
        if code == 200:
            self.fail("not_a_stream", f"The reply is not text/event-stream: {message}")
        if code == 401:
            message = f"{message} {HOW_TO_SEND_A_KEY}"
        self.fail(f"http_{code}", f"HTTP {code}: {message}")
