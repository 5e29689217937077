"""Stands between a harness and the server, and sends each request on as the runner's own evals would.

So a harness never holds the server's key or headers. And we learn what it does not record: which replies were
cut off, why requests failed, and whether it is the harness or the server that has stopped.
"""

import json
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock, Thread
from typing import Any, Self

from sweep.core.target import Target
from sweep.evals import Reply
from sweep.evals.client import SLOWEST_TOKENS_PER_S
from sweep.model import digest

Ask = Callable[[Mapping[str, Any]], Reply]

_UNKNOWN_CONTEXT = 32768
_NO_LOGPROBS = (
    "This task needs the log-probabilities of a prompt's tokens, from /v1/completions with `echo` and "
    "`logprobs`, and the server gave none. vLLM needs --max-logprobs to be 1 or more."
)


class HarnessRelay(ThreadingHTTPServer):
    """Listens on loopback. Other users of the machine can reach that, so it has an API key of its own."""

    request_queue_size = 4096

    def __init__(
        self, connect: Callable[[], AbstractContextManager[Ask]], model: str, context: int | None
    ) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.connect, self._context = connect, context or _UNKNOWN_CONTEXT
        self.target = Target(f"http://127.0.0.1:{self.server_port}", model, secrets.token_hex(16))
        self.has_been_asked = False
        self.lack: str | None = None  # what the server turned out not to have
        self.last_error: str | None = None
        self.active_at = time.monotonic()  # when a request last came or went
        self.owed_since: float | None = None  # since when the server has owed a reply and given none
        self.budget_s = 0.0  # the longest that a reply may fairly take
        self._lock, self._in_flight = Lock(), 0
        self._failures: dict[str, Reply] = {}  # by prompt, unless a later try worked
        self._finish_reasons: dict[str, str | None] = {}  # by prompt, and by reply

    def __enter__(self) -> Self:
        Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()
        self.server_close()

    @property
    def failures(self) -> list[Reply]:
        with self._lock:
            return list(self._failures.values())

    def finish_reason(self, prompt: str, reply: str) -> str | None:
        """A prompt that was sent as token ids is known only by its reply."""
        return self._finish_reasons.get(digest(prompt)) or self._finish_reasons.get(digest("reply", reply))

    def forward(self, request: Mapping[str, Any], ask: Ask) -> Reply:
        with self._lock:
            self._in_flight += 1
            self.has_been_asked = True
            self.active_at = time.monotonic()
            self.owed_since = self.owed_since or self.active_at
            budget = request.get("max_tokens") or self._context
            self.budget_s = max(self.budget_s, budget / SLOWEST_TOKENS_PER_S)
        reply = ask(request)
        if request.get("echo") and _lacks_logprobs(request, reply):
            self.lack = f"{_NO_LOGPROBS} {reply.error or ''}".strip()
            reply = replace(reply, error=self.lack)
        prompt = digest(_prompt_of(request))
        with self._lock:
            self._in_flight -= 1
            self.active_at = time.monotonic()
            if reply.http_status and not reply.turned_away:
                self.owed_since = self.active_at if self._in_flight else None
            if reply.error:
                self._failures[prompt], self.last_error = reply, reply.error
            else:
                self._failures.pop(prompt, None)
                self._finish_reasons[prompt] = reply.finish_reason
                self._finish_reasons[digest("reply", reply.text)] = reply.finish_reason
        return reply


class _Handler(BaseHTTPRequestHandler):
    """Serves one of the harness's connections, over one connection to the server."""

    server: HarnessRelay
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with self.server.connect() as self._ask, suppress(ConnectionError):  # the harness may be stopped
            super().handle()

    def do_POST(self) -> None:
        given, key = self.headers.get("Authorization", ""), f"Bearer {self.server.target.api_key}"
        if not secrets.compare_digest(given.encode(), key.encode()):
            self.send_error(401)
            return
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.forward(request, self._ask)
        status, body = 200, reply.body
        if reply.error:
            # sgl-eval would try any status but 400 for a whole minute, which helps only with a busy server.
            status = 503 if reply.turned_away else 400
            body = json.dumps({"error": {"message": reply.error}}).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args: object) -> None:
        pass


def _prompt_of(request: Mapping[str, Any]) -> str:
    """As lm-eval writes it in its samples."""
    prompt = request.get("messages") or request["prompt"]
    return prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)


def _lacks_logprobs(request: Mapping[str, Any], reply: Reply) -> bool:
    """If a server ignores `echo`, lm-eval gives every choice a likelihood of 1 and says nothing."""
    if reply.error:
        return "logprob" in reply.error.lower() and not reply.turned_away
    logprobs = json.loads(reply.body)["choices"][0].get("logprobs") or {}
    first = request["prompt"][0]
    prompt_tokens = len(first) if isinstance(first, list) else 2  # it is a batch of one, or else text
    return len(logprobs.get("token_logprobs") or ()) < prompt_tokens
