"""Makes the requests of one play. Each stream's next prompt is built in a thread, one call ahead."""

import json
import uuid
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from sweep.core.tokenizer import Tokenizer
from sweep.load.sessions.prompts import ConversationPrompt, StreamPrompt, TracePrompt, corpus_of
from sweep.load.sources.spool import encode_request
from sweep.load.workloads import RequestMaker, RequestSpec, seed_of
from sweep.model import Load, digest
from sweep.model.sessions import Session

_PARENT_HEADERS = {"x-dynamo-session-id": "X-Dynamo-Parent-Session-ID"}


class RequestBuilder:
    """What the plays of one point share."""

    def __init__(self, load: Load, repeat: int, model: str, tokenizer: Tokenizer) -> None:
        self.load, self.seed, self.tokenizer, self._model = load, seed_of(load, repeat), tokenizer, model
        self.thread = ThreadPoolExecutor(1, "prompts")
        self._maker = RequestMaker(load, repeat, tokenizer)
        self.salt = self._maker.salt

    def wait(self) -> None:
        """Returns once all the prompts that have been asked for are built."""
        self.thread.submit(int).result()

    def close(self) -> None:
        self.thread.shutdown(cancel_futures=True)

    def encode(
        self, fields: bytes, prompt: StreamPrompt, max_tokens: int | None
    ) -> tuple[RequestSpec, bytes]:
        own = json.loads(prompt.fields or fields) | {
            "messages": [],
            "max_completion_tokens": prompt.output_tokens,
        }
        spec = self._maker.with_body(own, 1, prompt.output_tokens)
        spec = spec._replace(max_tokens=max_tokens or spec.max_tokens)
        whole = spec._replace(content=spec.content | {"messages": msgspec.Raw(prompt.messages)})
        return spec, encode_request(whole, self.load, self._model)


class PlayRequests:
    """`index` is the session's place in its file, and `number` counts the point's plays."""

    def __init__(self, builder: RequestBuilder, session: Session, index: int, number: int) -> None:
        self._builder, self._session, self._id = builder, session, uuid.uuid4().hex[:24]
        self._seed = int(digest(builder.seed, index), 16) ^ builder.salt.number
        # A timed point plays a session again and again. Each play must look like another user's.
        self._marker = f"[rid:{digest(builder.seed, number)[:12]}]\n\n" if builder.load.duration_s else ""
        self._prompts: dict[int, StreamPrompt] = {}
        self._building: dict[int, Future[None]] = {}

    def prepare(self, stream: int, turn: int) -> None:
        """Starts to build this call's prompt, or frees the stream's memory if it has no such call."""
        if turn >= len(self._session.streams[stream].calls):
            self._prompts.pop(stream, None)
            self._building.pop(stream, None)
            return
        if stream not in self._prompts:
            self._prompts[stream] = self._new_prompt(stream)
        self._building[stream] = self._builder.thread.submit(self._prompts[stream].advance_to, turn)

    def is_ready(self, stream: int) -> bool:
        return self._building[stream].done()

    def take(self, stream: int, max_tokens: int | None) -> tuple[RequestSpec, bytes]:
        """Returns the call that was prepared, and its body."""
        self._building[stream].result()
        return self._builder.encode(self._session.fields, self._prompts[stream], max_tokens)

    def headers(self, stream: int, turn: int) -> bytes:
        load, parent = self._builder.load, self._session.streams[stream].spawned_by
        headers = {"X-Request-ID": f"{self._id}-{stream}-{turn}"}
        for name in load.session_headers:
            headers[name] = f"{self._id}-{stream}"
            if parent and name.lower() in _PARENT_HEADERS:
                headers[_PARENT_HEADERS[name.lower()]] = f"{self._id}-{parent[0]}"
        given = {name.lower() for name, _ in load.headers}
        return "".join(
            f"{name}: {text}\r\n" for name, text in headers.items() if name.lower() not in given
        ).encode()

    def _new_prompt(self, stream: int) -> StreamPrompt:
        builder, size, calls = self._builder, self._session.block_tokens, self._session.streams[stream].calls
        if not size:
            assert builder.load.output_tokens
            usual_tokens = builder.load.output_tokens[1]
            return ConversationPrompt(
                calls, builder.tokenizer, usual_tokens, self._seed, self._marker, builder.salt.tag
            )
        return TracePrompt(calls, corpus_of(builder.tokenizer), size, self._seed, stream, self._marker)
