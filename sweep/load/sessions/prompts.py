"""Builds a stream's prompts as JSON, each from the one before it."""

from abc import ABC, abstractmethod
from array import array
from functools import cache
from itertools import accumulate
from time import sleep

import msgspec
import numpy as np

from sweep.core.tokenizer import Tokenizer
from sweep.load.random_prompts import FIRST_WORD, one_token_texts
from sweep.load.salt import with_prefix
from sweep.model.sessions import Call, Role
from sweep.plan.sessions.trace_format import MAX_BLOCK_TOKENS

_STARTS = 2**18  # how many places in the corpus a block can start from
_BLOCKS_AT_ONCE = 128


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
