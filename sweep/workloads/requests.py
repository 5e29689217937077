"""Makes a point's requests and arrival times. The server counts a random prompt at exactly its length."""

import base64
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import accumulate, cycle
from math import ceil
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from sweep.core.errors import Failure, Status
from sweep.core.tokenizer import Tokenizer, chat_turns
from sweep.load.sources import RequestSpec
from sweep.load.summary import Numbers
from sweep.model import Load, digest
from sweep.model.load import OPEN_LOOP_S, Lengths, LoadSettings
from sweep.workloads.base import workload_of
from sweep.workloads.files import Prompt, text_turns
from sweep.workloads.lines import CHANGE_THE_PROMPT

_TIMED, _WARMUP, _TEST, _BLOCKS, _ARRIVALS = range(5)  # each has its own random numbers
_ENDLESS, _ENDLESS_ARRIVALS = 100, 101
WARMUP_LENGTHS = (128, 128), (16, 16)  # for a workload whose requests have no typical length
_PIXEL_SEEDS = 4  # how many of a prompt's last random numbers seed its images
_MAX_TEST_INPUT, _MAX_TEST_OUTPUT = 256, 4
Draws = NDArray[np.uint32]  # one random number for each token; equal numbers give equal tokens

FIRST_WORD = "the"  # templates trim their content, which would change how a random first word splits
_CANDIDATES = 16_384
_MIN_WORDS = 64
_MAX_TRIALS = 16


class RequestMaker:
    """Makes the requests of one point. Its workload calls the `draw_` and `from_` methods."""

    def __init__(self, load: Load, repeat: int, tokenizer: Tokenizer) -> None:
        self.load, self.seed, self.salt = load, load.seed(repeat), Salt(load)
        self._tokenizer = tokenizer
        self._workload = workload = workload_of(load)
        self._prompts: IdPrompts | TextPrompts
        if workload.prompt_format == "ids":
            self._chat, self._prompts = False, IdPrompts(tokenizer, workload.templated)
        else:
            # Random prompts go where the timed requests go, because a gateway may have no other route.
            self._chat = workload.routes == {"chat"} or (workload.templated and not tokenizer.has_template)
            templated = tokenizer.has_template and (self._chat or workload.templated)
            self._prompts = TextPrompts(tokenizer, templated, server_applies_it=self._chat)

    def timed(self) -> Iterator[RequestSpec]:
        is_endless = self.load.open_ended and self.load.input_tokens
        self._timed = self._random(_ENDLESS if is_endless else _TIMED)
        return self._workload.requests(self)

    def warmups(self) -> Iterator[RequestSpec]:
        """Warm-up prompts are always random, so that they put no timed prompt in a prefix cache."""
        load, random, data = self.load, self._random(_WARMUP), self._workload.data
        lengths = (load.input_tokens, load.output_tokens) if load.input_tokens else WARMUP_LENGTHS
        inputs, outputs = (_lengths(random, each, load.warmup_requests) for each in lengths)
        requests = map(self.from_draws, (_draw(random, length) for length in inputs), outputs)
        if not (data and data.models):
            return requests
        models = cycle(data.models)  # so that a LoRA adapter is loaded before the clock starts
        return (one._replace(content={"model": next(models)} | one.content) for one in requests)

    def test_request(self) -> RequestSpec:
        """Makes one short request of the same form as the timed ones."""
        inputs, outputs = self.load.input_tokens or WARMUP_LENGTHS[0], self.load.output_tokens or (1, 1)
        draws = _draw(self._random(_TEST), min(inputs[1], _MAX_TEST_INPUT))
        request = self.from_draws(draws, min(outputs[1], _MAX_TEST_OUTPUT))
        # Its length checks the tokenizer, which takes a tokenizer and a template to check.
        known = self._tokenizer.is_exact and (self._tokenizer.has_template or not self._chat)
        return request if known else request._replace(input_tokens=0)

    def due_times_s(self) -> Iterator[float] | None:
        """When each timed request is due, or None in a closed loop, which has no schedule."""
        load, rate = self.load, self.load.request_rate
        if load.is_paced:
            return (self._workload.due_s(index) or 0.0 for index in range(load.num_requests))
        if rate is None:
            return None
        if load.open_ended:
            return accumulate(self._endless_gaps_s(rate), initial=0.0)
        gaps = self._gaps(self._random(_ARRIVALS), load.num_requests - 1)
        return iter([0.0, *(np.cumsum(gaps) / rate).tolist()])

    def draw_lengths(self, count: int) -> list[tuple[int, int]]:
        """The lengths of the prompt and the reply, for this many requests."""
        inputs = _lengths(self._timed, self.load.input_tokens, count)
        outputs = _lengths(self._timed, self.load.output_tokens, count)
        return list(zip(inputs, outputs, strict=True))

    def draw_mirrored_lengths(self, count: int) -> Iterator[tuple[int, int]]:
        """Each pair is followed by its mirror image, so that even a short window has the right mean."""
        assert self.load.input_tokens and self.load.output_tokens
        for inputs, outputs in self.draw_lengths(count // 2):
            yield inputs, outputs
            yield sum(self.load.input_tokens) - inputs, sum(self.load.output_tokens) - outputs

    def draw_tokens(self, count: int) -> Draws:
        return _draw(self._timed, count)

    def shared_block(self, number: int, tokens: int) -> Draws:
        """The same for every request of the point that asks for this number."""
        return _draw(self._random(_BLOCKS, number), tokens)

    def from_draws(self, draws: Draws, max_tokens: int) -> RequestSpec:
        draws = self.salt.drawn(draws)
        prompt, length = self._prompts.make(draws)
        if not self._chat:
            return self.with_body({"prompt": prompt}, length, max_tokens)
        content: Any = prompt
        if self._workload.images:
            pixels = np.random.default_rng(draws[-_PIXEL_SEEDS:])
            images = [_image_part(pixels, *self._workload.image_size) for _ in range(self._workload.images)]
            content, length = [*images, {"type": "text", "text": prompt}], 0
        return self.with_body({"messages": [{"role": "user", "content": content}]}, length, max_tokens)

    def from_prompt(self, prompt: Prompt) -> RequestSpec:
        fields, lengths = dict(prompt.fields or {}), self.load.output_tokens
        assert lengths
        output = prompt.output_tokens or int(self._timed.integers(*lengths, endpoint=True))
        if prompt.messages:
            fields.setdefault("messages", chat_turns(prompt.messages))
        elif prompt.text and self._workload.templated:
            fields.setdefault("messages", chat_turns([("user", prompt.text)]))
        elif not prompt.is_chat:
            fields.setdefault("prompt", prompt.text)
        fields = self.salt.tagged(fields, self._tokenizer.encode)
        ids = self._ids_of(fields)
        if self._workload.prompt_format == "ids":
            if not ids:
                message = (
                    f"{self._tokenizer.name} cannot turn these prompts into ids. Use prompt_format=text."
                )
                raise Failure(Status.BAD_PROMPTS, message)
            fields |= {"prompt": ids}
            fields.pop("messages", None)
        return self.with_body(fields, len(ids), output)

    def with_body(self, fields: dict[str, Any], length: int, max_tokens: int) -> RequestSpec:
        """Lays `load.body` over a request's own fields."""
        body = self._workload.body
        content = _merged(fields, body)
        content |= self.salt.fields(content)
        own_limit = content.pop("max_tokens", None)
        if body.get("max_tokens"):
            content.pop("max_completion_tokens", None)
        max_tokens = content.get("max_completion_tokens") or own_limit or max_tokens
        altered = any(content.get(key) is not None for key in content.keys() & CHANGE_THE_PROMPT)
        return RequestSpec(content, 0 if altered else length, max_tokens)

    def _ids_of(self, request: dict[str, Any]) -> list[int]:
        """Returns the prompt's tokens, or none if only the server can tell what they are."""
        tokenizer, prompt = self._tokenizer, request.get("prompt")
        if isinstance(prompt, list):
            return prompt
        if not tokenizer.is_exact:
            return []
        if prompt:
            return tokenizer.encode(prompt, special=True)
        messages = request["messages"]
        # Engines join a message's parts in different ways, so their count is left to the server.
        has_parts = not all(isinstance(message.get("content"), str) for message in messages)
        if has_parts and self._workload.prompt_format != "ids":
            return []
        if tokenizer.has_template and (turns := text_turns(messages)):
            with suppress(Failure):  # the server may have been given another template
                return tokenizer.encode(tokenizer.chat(turns))
        return []

    def _random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *purpose])

    def _gaps(self, random: np.random.Generator, count: int) -> Numbers:
        """Their mean is exactly 1. Otherwise a short run would miss its rate by several percent."""
        if self._workload.arrival == "even" or not count:
            return np.ones(count)
        gaps = random.exponential(size=count)
        gaps /= gaps.mean()
        return gaps

    def _endless_gaps_s(self, rate: float) -> Iterator[float]:
        """Each minute's arrivals add up to exactly the rate."""
        random = self._random(_ENDLESS_ARRIVALS)
        count = ceil(rate * min(self._workload.duration_s or OPEN_LOOP_S, OPEN_LOOP_S))
        while True:
            yield from (self._gaps(random, count) / rate).tolist()


class Salt:
    """Makes prompts new to a prefix cache, and keeps their lengths and what they share.

    Random prompts get other tokens. A user's own get a `cache_salt`, or else a tag at their start.
    """

    def __init__(self, load: Load) -> None:
        self._text = load.settings.salt or ""
        self._in_field = load.sends_cache_salt
        self.number = int(digest(self._text), 16) if self._text else 0
        self.tag = f"[{self._text}]\n" if self._text and not self._in_field else ""

    def drawn(self, draws: Draws) -> Draws:
        """Equal draws stay equal, so that prompts still share their prefixes."""
        if not self.number:
            return draws
        mixed = (draws.astype(np.uint64) + np.uint64(self.number >> 32)) * np.uint64(self.number | 1)
        return (mixed >> np.uint64(32)).astype(np.uint32)

    def fields(self, request: dict[str, Any]) -> dict[str, str]:
        """A request's own `cache_salt` keeps it apart from other tenants', so it is kept within ours."""
        if not (self._text and self._in_field):
            return {}
        own = request.get("cache_salt")
        return {"cache_salt": digest(self._text, own) if own else self._text}

    def tagged(self, request: dict[str, Any], encode: Callable[[str], list[int]]) -> dict[str, Any]:
        if not self.tag:
            return request
        if messages := request.get("messages"):
            return request | {"messages": [with_prefix(messages[0], self.tag), *messages[1:]]}
        prompt = request["prompt"]
        if isinstance(prompt, str):
            return request | {"prompt": self.tag + prompt}
        return request | {"prompt": prompt[:1] + encode(self.tag) + prompt[1:]}  # after its start token


def with_prefix(message: dict[str, Any], text: str) -> dict[str, Any]:
    content = message.get("content") or ""
    return message | {
        "content": text + content if isinstance(content, str) else [{"type": "text", "text": text}, *content]
    }


def encode_request(spec: RequestSpec, settings: LoadSettings, model: str) -> bytes:
    usage = {"include_usage": True} | ({"continuous_usage_stats": True} if settings.running_usage else {})
    usual = {"temperature": 0, "stream_options": usage, "ignore_eos": settings.ignore_eos or None}
    body: dict[str, Any] = (
        usual | spec.content | {"model": spec.content.get("model") or model, "stream": True}
    )
    if isinstance(body["stream_options"], dict):
        body["stream_options"] = usage | body["stream_options"]
    # The completions API knows only the older name.
    newer_name = body.pop("max_completion_tokens", None) and "messages" in body
    body["max_completion_tokens" if newer_name else "max_tokens"] = spec.max_tokens
    if isinstance(body.get("min_tokens"), int):  # engines refuse more, and a warm-up may be short
        body["min_tokens"] = min(body["min_tokens"], spec.max_tokens)
    return msgspec.json.encode({key: value for key, value in body.items() if value is not None})


def _merged(fields: dict[str, Any], body: dict[str, Any]) -> dict[str, Any]:
    """A mapping such as `chat_template_kwargs` keeps the keys that `body` does not set."""
    both = [key for key in body if isinstance(body[key], dict) and isinstance(fields.get(key), dict)]
    return fields | body | {key: fields[key] | body[key] for key in both}


def _lengths(random: np.random.Generator, lengths: Lengths | None, count: int) -> list[int]:
    assert lengths
    return list(map(int, random.integers(*lengths, size=count, endpoint=True)))


def _draw(random: np.random.Generator, count: int) -> Draws:
    return random.integers(2**32, size=count, dtype=np.uint32)


def _image_part(random: np.random.Generator, width: int, height: int) -> dict[str, Any]:
    """A JPEG of random pixels as a part of a chat message, which no cache has seen before."""
    from PIL import Image

    jpeg = io.BytesIO()
    Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8)).save(jpeg, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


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
