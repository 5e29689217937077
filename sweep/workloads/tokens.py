"""Makes random prompts that the server will count at exactly the length that was asked for."""

from functools import cache

import msgspec
import numpy as np
from numpy.typing import NDArray

from sweep.core.errors import Failure, Status
from sweep.core.tokenizer import Tokenizer

Draws = NDArray[np.uint32]  # one random number for each token; equal numbers give equal tokens

FIRST_WORD = "the"  # templates trim their content, which would change how a random first word splits
_CANDIDATES = 16_384
_MIN_WORDS = 64
_MAX_TRIALS = 16


class IdPrompts:
    """Makes prompts of token ids. `make` returns a prompt, as JSON, and its length in tokens."""

    def __init__(self, tokenizer: Tokenizer, chat_template: bool) -> None:
        # Joining ids that are already text is several times quicker than encoding a list of numbers.
        self._ids = np.array([b"%d," % id_ for id_ in tokenizer.ordinary_ids])
        around = list(map(tokenizer.encode, _text_around(tokenizer, chat_template)))
        self._before, self._after = (b"".join(b"%d," % id_ for id_ in ids) for ids in around)
        self._overhead = sum(map(len, around))

    def make(self, draws: Draws) -> tuple[msgspec.Raw, int]:
        free = draws[: _room(len(draws), self._overhead)]
        drawn = self._ids.take(free % len(self._ids)).tobytes().replace(b"\0", b"")  # numpy pads with these
        return msgspec.Raw(b"[%b]" % (self._before + drawn + self._after)[:-1]), len(draws)


class TextPrompts:
    """Makes prompts of text from words that are one token each, so their length needs no tokenizing."""

    def __init__(self, tokenizer: Tokenizer, chat_template: bool, server_applies_it: bool) -> None:
        self._tokenizer, self._server_applies_it = tokenizer, server_applies_it
        self._around = _text_around(tokenizer, chat_template)
        self._first = FIRST_WORD if chat_template else ""
        self._words = _one_token_words(tokenizer)
        self._overhead = self._count(self._first + "".join(self._words[:8])) - len(self._words[:8])

    def make(self, draws: Draws) -> tuple[str, int]:
        free = draws[: _room(len(draws), self._overhead)]
        if len(self._words) >= _MIN_WORDS:
            content, length = self._first + "".join(self._words[free % len(self._words)].tolist()), len(draws)
        else:
            content, length = self._by_trial(free, len(draws))
        return content if self._server_applies_it else content.join(self._around), length

    def _by_trial(self, draws: Draws, wanted: int) -> tuple[str, int]:
        """Makes text for a vocabulary that has too few one-token words.

        Other tokens may merge when they are joined, so it counts them and adjusts until the length is right.
        """
        pieces, kept = _one_token_pieces(self._tokenizer), len(draws)
        for _ in range(_MAX_TRIALS):
            content = self._first + "".join(pieces[np.resize(draws, kept) % len(pieces)].tolist())
            if (length := self._count(content)) == wanted:
                break
            kept = max(1, kept + wanted - length)
        return content, length

    def _count(self, content: str) -> int:
        return len(self._tokenizer.encode(content.join(self._around), special=not self._server_applies_it))


def one_token_texts(tokenizer: Tokenizer) -> list[str]:
    """Words that can be joined in any order. A vocabulary with too few gives pieces, which may merge."""
    words = _one_token_words(tokenizer)
    return list(words if len(words) >= _MIN_WORDS else _one_token_pieces(tokenizer))


def _text_around(tokenizer: Tokenizer, chat_template: bool) -> tuple[str, str]:
    """Returns what the chat template puts before and after a user's message."""
    return tokenizer.chat([("user", "\0")]).partition("\0")[::2] if chat_template else ("", "")


def _room(length: int, overhead: int) -> int:
    if length <= overhead:
        message = f"A prompt of {length} tokens is too short: its template alone takes {overhead}."
        raise Failure(Status.BAD_PROMPTS, message)
    return length - overhead


@cache
def _one_token_words(tokenizer: Tokenizer) -> NDArray[np.object_]:
    """Finds words that, with their leading space, are still one token when they follow another word."""
    ordinary, first = tokenizer.ordinary_ids, tokenizer.encode(FIRST_WORD)
    pairs = [[*first, id_] for id_ in ordinary[:: len(ordinary) // _CANDIDATES + 1]]
    lead = tokenizer.backend.decode(first)
    texts = zip(pairs, tokenizer.backend.decode_batch(pairs), strict=True)
    words = [
        word
        for pair, text in texts
        if (word := text.removeprefix(lead))[:1] == " "
        and word[1:].isalpha()
        and tokenizer.encode(text) == pair
    ]
    # The words are of no use if the tokenizer merges tokens across spaces.
    sample = words[::8]
    if len(tokenizer.encode(FIRST_WORD + "".join(sample))) != len(first) + len(sample):
        words = []
    return np.array(words, dtype=object)


@cache
def _one_token_pieces(tokenizer: Tokenizer) -> NDArray[np.object_]:
    """Finds runs of letters or digits that are one token when they stand alone."""
    texts = tokenizer.backend.decode_batch([[id_] for id_ in tokenizer.ordinary_ids[:_CANDIDATES]])
    pieces = [text for text in texts if text.isalnum() and len(tokenizer.encode(text)) == 1]
    if not pieces:
        raise Failure(Status.BAD_PROMPTS, f"Cannot make text with {tokenizer.name}. Add prompt_format=ids.")
    return np.array(pieces, dtype=object)
