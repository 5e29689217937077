"""Sends an eval's questions to a server, and gives up if the server stops answering."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

import httpx
import msgspec

from sweep.core.redact import scrub
from sweep.core.target import HOW_TO_SEND_A_KEY, Target
from sweep.core.tokenizer import Tokenizer
from sweep.evals.base import Reply
from sweep.evals.replies import BrokenReply, read_reply, read_stream

# A reply counts only once it is whole, so a server is given the time to write its token budget at this pace.
SLOWEST_TOKENS_PER_S = 5
_SLOWEST_PROMPT_BYTES_PER_S = 4000  # and to read its prompt at this one, which is about 1,000 tokens
_MAX_ERROR_LENGTH = 300
_BUSY_CODES = (429, 502, 503, 504)  # a gateway or a full queue turned the question away
RETRY_PAUSES_S = (0.5, 2.0)


class _Request(NamedTuple):
    route: str
    body: bytes
    read: Callable[[bytes], Reply]


_Requests = SimpleQueue[tuple[int, _Request]]  # each with its number
_Replies = SimpleQueue[tuple[int, Reply]]


class EvalClient:
    """`timeout_s` limits a stall, not the whole eval. An endpoint may not tell its `context` or `engine`."""

    def __init__(
        self,
        target: Target,
        context: int | None,
        timeout_s: float,
        engine: str | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self.target, self.context, self.timeout_s = target, context, timeout_s
        self.engine, self.tokenizer = engine, tokenizer or Tokenizer.toy()
        self._patience_s = timeout_s
        self._given_up = False

    def ask(
        self, requests: Sequence[Mapping[str, Any]], concurrency: int, route: str | None = None
    ) -> list[Reply]:
        """Returns a reply to each request, in order. After a stall, later calls send nothing.

        A reply to a request with `stream` is put together from its chunks. With a `route`, such as an
        engine's own, the requests are sent as they are, and each response is left unread in `Reply.body`.
        """
        unasked: _Requests = SimpleQueue()
        finished: _Replies = SimpleQueue()
        for number, request in enumerate(requests):
            encoded = self._encoded(request, route)
            unasked.put((number, encoded))
            budget = request.get("max_tokens") or request.get("max_completion_tokens") or 0
            reading_s = len(encoded.body) // _SLOWEST_PROMPT_BYTES_PER_S
            self._patience_s = max(self._patience_s, budget / SLOWEST_TOKENS_PER_S, reading_s)
        # A thread pool would wait at exit for the threads that a frozen server is holding.
        for _ in range(min(concurrency, len(requests))):
            Thread(target=self._work, args=(unasked, finished), daemon=True).start()
        replies: dict[int, Reply] = {}
        deadline = time.monotonic() + self._patience_s
        try:
            while len(replies) < len(requests) and not self._given_up:
                number, reply = finished.get(timeout=max(deadline - time.monotonic(), 0))
                replies[number] = reply
                # An error is no sign of life: connections to a frozen server time out one after another.
                if reply.error is None:
                    deadline = time.monotonic() + self._patience_s
        except Empty:
            pass
        finally:
            self._given_up = len(replies) < len(requests)
        stalled = Reply(error=f"the server answered nothing for {self._patience_s:g} s")
        return [replies.get(number, stalled) for number in range(len(requests))]

    def get(self, route: str) -> dict[str, Any]:
        """The JSON object that the server gives at this route, which is empty if it gives none."""
        with self.target.client(self.timeout_s) as client, suppress(httpx.HTTPError, msgspec.DecodeError):
            return msgspec.json.decode(client.get(route).content, type=dict[str, Any])
        return {}

    @contextmanager
    def connection(self) -> Iterator[Callable[[Mapping[str, Any]], Reply]]:
        """Yields a function that asks one question, for a thread that watches for stalls by itself."""
        with self._http_client() as client:
            yield lambda request: self._ask_until_taken(client, self._encoded(request, None))

    def _http_client(self) -> httpx.Client:
        client = self.target.client(self._patience_s)
        client.timeout = httpx.Timeout(None, connect=client.timeout.connect)
        return client

    def _encoded(self, request: Mapping[str, Any], route: str | None) -> _Request:
        if route:
            return _Request(route, msgspec.json.encode(request), lambda body: Reply())
        return _Request(
            "/v1/chat/completions" if "messages" in request else "/v1/completions",
            msgspec.json.encode({"model": self.target.model, **request}),
            read_stream if request.get("stream") else read_reply,
        )

    def _work(self, unasked: _Requests, finished: _Replies) -> None:
        # Each thread has its own client, because a shared one scans all its connections on every request.
        with self._http_client() as client, suppress(Empty):
            while not self._given_up:
                number, request = unasked.get_nowait()
                finished.put((number, self._ask_until_taken(client, request)))

    def _ask_until_taken(self, client: httpx.Client, request: _Request) -> Reply:
        reply = self._ask_one(client, request)
        for pause_s in RETRY_PAUSES_S:
            if self._given_up or not reply.turned_away:
                break
            time.sleep(pause_s)
            reply = self._ask_one(client, request)
        return reply

    def _ask_one(self, client: httpx.Client, request: _Request) -> Reply:
        headers = {"Content-Type": "application/json"}
        try:
            response = client.post(request.route, content=request.body, headers=headers)
        except httpx.HTTPError as error:
            return Reply(error=self._brief(f"{type(error).__name__}: {error}"))
        status = response.status_code
        if not response.is_success:
            refusal = self._brief(f"HTTP {status}: {response.text}")
            if status == 401:
                refusal += f" {HOW_TO_SEND_A_KEY}"
            return Reply(error=refusal, turned_away=status in _BUSY_CODES, http_status=status)
        try:
            return replace(request.read(response.content), http_status=status, body=response.content)
        except BrokenReply as error:
            return Reply(error=self._brief(str(error)), http_status=status)

    def _brief(self, why: str) -> str:
        return " ".join(scrub(why, self.target.secrets).split())[:_MAX_ERROR_LENGTH]
