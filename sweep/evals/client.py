"""Sends an eval's questions to a server, and gives up if the server stops answering."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Annotated, Any

import httpx
import msgspec

from sweep.core.redact import scrub
from sweep.core.target import HOW_TO_SEND_A_KEY, Target
from sweep.evals.base import Reply

# Replies are not streamed, so a server is given the time to write a whole token budget at this pace.
SLOWEST_TOKENS_PER_S = 5
_MAX_ERROR_LENGTH = 300
_BUSY_CODES = (429, 502, 503, 504)  # a gateway or a full queue turned the question away
RETRY_PAUSES_S = (0.5, 2.0)


class _ResponseMessage(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None  # vLLM's name
    reasoning_content: str | None = None  # SGLang's


class _Choice(msgspec.Struct):
    text: str | None = None
    message: _ResponseMessage = msgspec.field(default_factory=_ResponseMessage)
    finish_reason: str | None = None


class _ResponseBody(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]


_Requests = SimpleQueue[tuple[int, str, bytes]]  # each with its number and its route
_Replies = SimpleQueue[tuple[int, Reply]]


class EvalClient:
    """`timeout_s` limits a stall, not the whole eval."""

    def __init__(self, target: Target, context: int | None, timeout_s: float) -> None:
        self.target, self.context, self.timeout_s = target, context, timeout_s
        self._patience_s = timeout_s
        self._given_up = False

    def ask(self, requests: Sequence[Mapping[str, Any]], concurrency: int) -> list[Reply]:
        """Returns a reply to each request, in order. After a stall, later calls send nothing."""
        unasked: _Requests = SimpleQueue()
        finished: _Replies = SimpleQueue()
        for number, request in enumerate(requests):
            route = "/v1/chat/completions" if "messages" in request else "/v1/completions"
            unasked.put((number, route, msgspec.json.encode({"model": self.target.model, **request})))
            budget = request.get("max_tokens") or request.get("max_completion_tokens") or 0
            self._patience_s = max(self._patience_s, budget / SLOWEST_TOKENS_PER_S)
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

    def _work(self, unasked: _Requests, finished: _Replies) -> None:
        # Each thread has its own client, because a shared one scans all its connections on every request.
        with self.target.client(self._patience_s) as client, suppress(Empty):
            client.timeout = httpx.Timeout(None, connect=client.timeout.connect)
            while not self._given_up:
                number, route, body = unasked.get_nowait()
                finished.put((number, self._ask_until_taken(client, route, body)))

    def _ask_until_taken(self, client: httpx.Client, route: str, body: bytes) -> Reply:
        reply = self._ask_one(client, route, body)
        for pause_s in RETRY_PAUSES_S:
            if self._given_up or not reply.turned_away:
                break
            time.sleep(pause_s)
            reply = self._ask_one(client, route, body)
        return reply

    def _ask_one(self, client: httpx.Client, route: str, body: bytes) -> Reply:
        try:
            response = client.post(route, content=body, headers={"Content-Type": "application/json"})
            if response.status_code == 401:
                refusal = self._failed(f"HTTP 401: {response.text}").error
                return Reply(error=f"{refusal} {HOW_TO_SEND_A_KEY}")
            if not response.is_success:
                return self._failed(
                    f"HTTP {response.status_code}: {response.text}", response.status_code in _BUSY_CODES
                )
            choice = msgspec.json.decode(response.content, type=_ResponseBody).choices[0]
        except httpx.HTTPError as error:
            return self._failed(f"{type(error).__name__}: {error}")
        except (msgspec.DecodeError, UnicodeDecodeError):
            return self._failed(f"not a completion: {response.text}")
        if choice.finish_reason in ("abort", "error"):
            return self._failed(f"the server ended the reply with '{choice.finish_reason}'")
        message = choice.message
        texts = (choice.text, message.content, message.reasoning, message.reasoning_content)
        return Reply(next((text for text in texts if text and text.strip()), ""), choice.finish_reason)

    def _failed(self, why: str, turned_away: bool = False) -> Reply:
        return Reply(
            error=" ".join(scrub(why, self.target.secrets).split())[:_MAX_ERROR_LENGTH],
            turned_away=turned_away,
        )
