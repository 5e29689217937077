"""Builds a play's requests. Each stream's next prompt is made in a thread, from the one before it."""

import json
import uuid
from abc import ABC, abstractmethod
from array import array
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import accumulate
from time import sleep

import msgspec
import numpy as np

from sweep.core.tokenizer import Tokenizer
from sweep.load.sources import RequestSpec
from sweep.model import Point, digest
from sweep.workloads.requests import FIRST_WORD, RequestMaker, encode_request, one_token_texts, with_prefix
from sweep.workloads.sessions import Sessions
from sweep.workloads.sessions.recorded import Call, Role, Session
from sweep.workloads.sessions.streams import MAX_BLOCK_TOKENS

_STARTS = 2**18  # how many places in the corpus a block can start from
_BLOCKS_AT_ONCE = 128

_PARENT_HEADERS = {"x-dynamo-session-id": "X-Dynamo-Parent-Session-ID"}


class Corpus:
    """A long text of random words that are one token each. A block of a prompt is a slice of it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        escaped = [msgspec.json.encode(word)[1:-1] for word in one_token_texts(tokenizer)]
        draws = np.random.default_rng(0).integers(len(escaped), size=_STARTS + MAX_BLOCK_TOKENS)
        words = [escaped[draw] for draw in draws.tolist()]
        self._text, self._offsets = b"".join(words), array("I", accumulate(map(len, words), initial=0))

    def words(self, seed: tuple[int, ...], count: int, opening: bool) -> bytes:
        """Equal seeds give equal words. `opening` is for the start of a message, which has no space."""
        start = hash(seed) % _STARTS  # the hash of whole numbers is the same in every process
        text = self._text[self._offsets[start + opening] : self._offsets[start + count]]
        return FIRST_WORD.encode() + text if opening else text


corpus_of = cache(Corpus)


class StreamPrompt(ABC):
    """Holds one prompt at a time. The attributes describe the call that `advance_to` last reached."""

    def __init__(self, calls: list[Call]) -> None:
        self._calls, self._turn = calls, -1
        self.messages = bytearray()
        self.output_tokens = 0
        self.fields: bytes | None = None  # the call's own, in place of its session's

    def advance_to(self, turn: int) -> None:
        while self._turn < turn:
            self._turn += 1
            self._add(self._calls[self._turn])

    @abstractmethod
    def _add(self, call: Call) -> None: ...


class TracePrompt(StreamPrompt):
    """`seed` is the session's, so its streams share blocks. `marker` opens the first user message."""

    def __init__(
        self, calls: list[Call], corpus: Corpus, block_tokens: int, seed: int, stream: int, marker: str
    ) -> None:
        super().__init__(calls)
        self._corpus, self._block_tokens, self._seed, self._stream = corpus, block_tokens, seed, stream
        self._marker = msgspec.json.encode(marker)[1:-1]
        self._roles, self._ends = bytearray(), array("Q", [0])  # of the blocks in `messages`

    def _add(self, call: Call) -> None:
        kept, size = call.kept_blocks, self._block_tokens
        del self._roles[kept:], self._ends[kept + 1 :], self.messages[self._ends[kept] :]
        for role, first, stop in call.new_blocks:
            for number in range(first, stop):
                self._add_block(role, (self._seed, number), size)
        for start in range(len(self._roles) * size, call.input_tokens, size):
            seed = (self._seed, self._stream, self._turn, start)
            self._add_block(Role.USER, seed, min(size, call.input_tokens - start))
        self.messages += b'"}]'
        self.output_tokens = call.output_tokens

    def _add_block(self, role: Role, seed: tuple[int, ...], tokens: int) -> None:
        previous = self._roles[-1] if self._roles else None
        if role != previous:
            lead = b"[" if previous is None else b'"},'
            self.messages += b'%b{"role":"%b","content":"' % (lead, role.name.lower().encode())
            if role == Role.USER and previous != Role.ASSISTANT:
                self.messages += self._marker
        self.messages += self._corpus.words(seed, tokens, opening=role != previous)
        self._roles.append(role)
        self._ends.append(len(self.messages))
        if not len(self._roles) % _BLOCKS_AT_ONCE:
            sleep(0)  # hands the interpreter to the timing loop, if it is waiting


class ConversationPrompt(StreamPrompt):
    """A reply is as long as the file says or as the recorded one, and otherwise has `usual_tokens`."""

    def __init__(
        self, calls: list[Call], tokenizer: Tokenizer, usual_tokens: int, seed: int, marker: str, tag: str
    ) -> None:
        """`marker` opens the first user message, and `tag` the very first."""
        super().__init__(calls)
        self._seed, self._tag = seed, tag
        self._tokenizer, self._usual_tokens, self._marker = tokenizer, usual_tokens, marker

    def _add(self, call: Call) -> None:
        change = call.change
        if change.follows_unrecorded_reply:
            self.messages[-1:] = b',{"role":"assistant","content":"%b"}]' % self._made_up_reply()
        if self._turn and change.repeated_share is None:
            self.messages[-1:] = b",%b]" % change.messages
        else:
            self.messages[:] = self._marked(b"[%b]" % change.messages)
        self.fields = change.fields
        self.output_tokens = (
            call.output_tokens or len(self._tokenizer.encode(call.reply)) or self._usual_tokens
        )

    def _made_up_reply(self) -> bytes:
        """It is as long as the reply that the last call asked for."""
        corpus, tokens = corpus_of(self._tokenizer), self.output_tokens
        return b"".join(
            corpus.words((self._seed, self._turn, start), min(MAX_BLOCK_TOKENS, tokens - start), not start)
            for start in range(0, tokens, MAX_BLOCK_TOKENS)
        )

    def _marked(self, encoded: bytes) -> bytes:
        messages = msgspec.json.decode(encoded)
        first = next((n for n, each in enumerate(messages) if each["role"] == "user"), None)
        if first is not None and self._marker:
            messages[first] = with_prefix(messages[first], self._marker)
        if self._tag:
            messages[0] = with_prefix(messages[0], self._tag)
        return msgspec.json.encode(messages)


class RequestBuilder:
    """What the plays of one point share."""

    def __init__(self, workload: Sessions, point: Point, model: str, tokenizer: Tokenizer) -> None:
        self.workload, self.load, self.tokenizer, self._model = workload, point.load, tokenizer, model
        self.thread = ThreadPoolExecutor(1, "prompts")
        self._maker = RequestMaker(point.load, point.sample, tokenizer)
        self.seed, self.salt = self._maker.seed, self._maker.salt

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
        return spec, encode_request(whole, self.workload, self._model)


class PlayRequests:
    """`index` is the session's place in its file, and `number` counts the point's plays."""

    def __init__(self, builder: RequestBuilder, session: Session, index: int, number: int) -> None:
        self._builder, self._session, self._id = builder, session, uuid.uuid4().hex[:24]
        self._seed = int(digest(builder.seed, index), 16) ^ builder.salt.number
        # A timed point plays a session again and again. Each play must look like another user's.
        self._marker = f"[rid:{digest(builder.seed, number)[:12]}]\n\n" if builder.workload.duration_s else ""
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
        workload, parent = self._builder.workload, self._session.streams[stream].spawned_by
        headers = {"X-Request-ID": f"{self._id}-{stream}-{turn}"}
        for name in workload.session_headers:
            headers[name] = f"{self._id}-{stream}"
            if parent and name.lower() in _PARENT_HEADERS:
                headers[_PARENT_HEADERS[name.lower()]] = f"{self._id}-{parent[0]}"
        given = {name.lower() for name, _ in workload.sent_headers}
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
