"""Random prompts that the server will count at exactly the length asked for."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from sweep.errors import Failure
from sweep.load.tokenizer import Tokenizer

Draws = NDArray[np.uint32]  # one random number a token; equal draws give equal tokens

_FIRST_WORD = "the"  # templates trim their content, which would change how a random first word splits
_MARK = "\0"
_CANDIDATES = 16_384
_FEWEST_WORDS = 64
_MOST_TRIALS = 16


class IdPrompts:
    def __init__(self, tokenizer: Tokenizer, chat_template: bool) -> None:
        self._ids = np.array(tokenizer.ordinary_ids)
        before, _, after = (
            tokenizer.chat([("user", _MARK)]).partition(_MARK) if chat_template else ("", "", "")
        )
        self._before, self._after = tokenizer.encode(before), tokenizer.encode(after)

    def make(self, draws: Draws) -> tuple[list[int], int]:
        free = draws[: _room(len(draws), len(self._before) + len(self._after))]
        return self._before + self._ids[free % len(self._ids)].tolist() + self._after, len(draws)


class TextPrompts:
    """Joins words that are one token each, so that no prompt has to be tokenized to know its length."""

    def __init__(self, tokenizer: Tokenizer, chat_template: bool, server_applies_it: bool) -> None:
        self._tokenizer, self._server_applies_it = tokenizer, server_applies_it
        self._around = tokenizer.chat([("user", _MARK)]).partition(_MARK)[::2] if chat_template else ("", "")
        self._first = _FIRST_WORD if chat_template else ""
        self._words = _one_token_words(tokenizer)
        self._overhead = self._count(self._first + "".join(self._words[:8])) - len(self._words[:8])

    def make(self, draws: Draws) -> tuple[str, int]:
        free = draws[: _room(len(draws), self._overhead)]
        if len(self._words) >= _FEWEST_WORDS:
            content, length = self._first + "".join(self._words[free % len(self._words)].tolist()), len(draws)
        else:
            content, length = self._by_trial(free, len(draws))
        return content if self._server_applies_it else content.join(self._around), length

    def _by_trial(self, draws: Draws, wanted: int) -> tuple[str, int]:
        """With no such words: joins other tokens, which may merge, until the count is right."""
        pieces, kept = _one_token_pieces(self._tokenizer), len(draws)
        for _ in range(_MOST_TRIALS):
            content = self._first + "".join(pieces[np.resize(draws, kept) % len(pieces)].tolist())
            if (length := self._count(content)) == wanted:
                break
            kept = max(1, kept + wanted - length)
        return content, length

    def _count(self, content: str) -> int:
        return len(self._tokenizer.encode(content.join(self._around), special=not self._server_applies_it))


def _room(length: int, overhead: int) -> int:
    if length <= overhead:
        raise Failure(
            "bad_prompts", f"A prompt of {length} tokens is too short: its template alone takes {overhead}."
        )
    return length - overhead


@cache
def _one_token_words(tokenizer: Tokenizer) -> NDArray[np.object_]:
    """Words, each with its leading space, that come back as the same single token after another word."""
    ordinary, first = tokenizer.ordinary_ids, tokenizer.encode(_FIRST_WORD)
    pairs = [[*first, id_] for id_ in ordinary[:: len(ordinary) // _CANDIDATES + 1]]
    lead = tokenizer.decode(first)
    texts = zip(pairs, tokenizer.backend.decode_batch(pairs), strict=True)
    words = [
        word
        for pair, text in texts
        if (word := text.removeprefix(lead))[:1] == " "
        and word[1:].isalpha()
        and tokenizer.encode(text) == pair
    ]
    # A tokenizer that merges across spaces fails this.
    sample = words[::8]
    if len(tokenizer.encode(_FIRST_WORD + "".join(sample))) != len(first) + len(sample):
        words = []
    return np.array(words, dtype=object)


@cache
def _one_token_pieces(tokenizer: Tokenizer) -> NDArray[np.object_]:
    """Runs of letters or digits that are one token when they stand alone."""
    texts = tokenizer.backend.decode_batch([[id_] for id_ in tokenizer.ordinary_ids[:_CANDIDATES]])
    pieces = [text for text in texts if text.isalnum() and len(tokenizer.encode(text)) == 1]
    if not pieces:
        raise Failure("bad_prompts", f"Cannot make text with {tokenizer.name}. Add prompt_format=ids.")
    return np.array(pieces, dtype=object)
