"""Makes a point's prompts and arrival times, at random or from a user's prompt file or trace."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from sweep.core.errors import Failure
from sweep.core.status import Status
from sweep.core.tokenizer import Tokenizer, chat_turns
from sweep.load.random_images import image_part
from sweep.load.random_prompts import Draws, IdPrompts, TextPrompts
from sweep.load.salt import Salt
from sweep.model import Load, Prompt, digest
from sweep.plan.prompt_digests import text_turns
from sweep.plan.request_fields import CHANGE_THE_PROMPT

_TIMED, _WARMUP, _TEST, _BLOCKS, _ARRIVALS = range(5)  # each has its own random numbers
_WARMUP_INPUT, _WARMUP_OUTPUT = 128, 16  # for a file, whose requests have no typical length
_PIXEL_SEEDS = 4  # how many of a prompt's last random numbers seed its images
_MAX_TEST_INPUT, _MAX_TEST_OUTPUT = 256, 4


class RequestSpec(NamedTuple):
    """What a request asks for, before it is encoded."""

    content: dict[str, Any]  # "prompt" or "messages", and any other fields; one that is None is left out
    input_tokens: int  # 0 if only the server can count them
    max_tokens: int


class RequestMaker:
    """Makes the requests of one point.

    Its random numbers are seeded by the load and the repeat. Two points therefore get different
    prompts, while the arms of one comparison get the same ones.
    """

    def __init__(self, load: Load, repeat: int, tokenizer: Tokenizer) -> None:
        self.load, self._tokenizer = load, tokenizer
        self._seed, self.salt = seed_of(load, repeat), Salt(load)
        self._body: dict[str, Any] = json.loads(load.body)
        self._prompts: IdPrompts | TextPrompts
        if load.prompt_format == "ids":
            self._chat, self._prompts = False, IdPrompts(tokenizer, load.chat_template)
        else:
            self._chat = _random_prompts_are_chats(load, tokenizer)
            templated = tokenizer.has_template and (self._chat or load.chat_template)
            self._prompts = TextPrompts(tokenizer, templated, server_applies_it=self._chat)

    def timed(self) -> Iterator[RequestSpec]:
        load, random = self.load, self._random(_TIMED)
        if load.file is None:
            return self._random_requests(load, load.num_requests, random)
        make = self._from_trace if load.file.kind == "trace" else self._from_prompt
        return (make(prompt, random) for prompt in islice(load.file.prompts, load.num_requests))

    def warmups(self) -> Iterator[RequestSpec]:
        """Warm-up prompts are always random, so that they put no timed prompt in a prefix cache."""
        load = replace(self.load, shared_prefix_tokens=0)
        if load.file:
            load = replace(load, input_tokens=(_WARMUP_INPUT,) * 2, output_tokens=(_WARMUP_OUTPUT,) * 2)
        requests = self._random_requests(load, load.warmup_requests, self._random(_WARMUP))
        if not (load.file and load.file.models):
            return requests
        models = cycle(load.file.models)  # so that a LoRA adapter is loaded before the clock starts
        return (one._replace(content={"model": next(models)} | one.content) for one in requests)

    def test_request(self) -> RequestSpec:
        """Makes one short request of the same form as the timed ones."""
        inputs, outputs = self.load.input_tokens, self.load.output_tokens
        draws = _draw(self._random(_TEST), min(inputs[1], _MAX_TEST_INPUT) if inputs else _WARMUP_INPUT)
        request = self._request(draws, min(outputs[1], _MAX_TEST_OUTPUT) if outputs else 1)
        # Its length checks the tokenizer, which takes a tokenizer and a template to check.
        known = self._tokenizer.is_exact and (self._tokenizer.has_template or not self._chat)
        return request if known else request._replace(input_tokens=0)

    def due_times_s(self) -> list[float] | None:
        """Returns when each timed request is due, or None in a closed loop, which has no schedule."""
        load = self.load
        if load.file and load.trace_speed:
            times = [prompt.at_ms or 0 for prompt in islice(load.file.prompts, load.num_requests)]
            return [(at_ms - times[0]) / 1000 / load.trace_speed for at_ms in times]
        if load.request_rate is None:
            return None
        gaps = np.ones(load.num_requests - 1)
        if load.arrival == "poisson" and len(gaps):
            gaps = self._random(_ARRIVALS).exponential(size=len(gaps))
            gaps /= gaps.mean()  # otherwise a short run would miss its rate by several percent
        return [0.0, *(np.cumsum(gaps) / load.request_rate).tolist()]

    def _random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, *purpose])

    def _lengths(self, bounds: tuple[int, int], count: int, random: np.random.Generator) -> list[int]:
        return list(map(int, random.integers(*bounds, size=count, endpoint=True)))

    def _random_requests(self, load: Load, count: int, random: np.random.Generator) -> Iterator[RequestSpec]:
        assert load.input_tokens and load.output_tokens
        inputs = self._lengths(load.input_tokens, count, random)
        outputs = self._lengths(load.output_tokens, count, random)
        for index, (length, output) in enumerate(zip(inputs, outputs, strict=True)):
            draws = _draw(random, length)
            if shared := load.shared_prefix_tokens:
                draws[:shared] = _draw(self._random(_BLOCKS, index % load.shared_prefixes), shared)
            yield self._request(draws, output)

    def _from_trace(self, line: Prompt, random: np.random.Generator) -> RequestSpec:
        """Makes a prompt in which equal hash ids give equal blocks of tokens."""
        assert line.input_tokens and line.output_tokens
        draws = _draw(random, line.input_tokens)
        size = self.load.trace_block_tokens
        for start, hash_id in zip(range(0, len(draws), size), line.hash_ids, strict=False):
            block = draws[start : start + size]
            block[:] = _draw(self._random(_BLOCKS, hash_id), size)[: len(block)]
        output = self.load.output_tokens[1] if self.load.output_tokens else line.output_tokens
        return self._request(draws, output)

    def _from_prompt(self, prompt: Prompt, random: np.random.Generator) -> RequestSpec:
        load, fields = self.load, dict(prompt.fields or {})
        assert load.output_tokens
        output = prompt.output_tokens or int(random.integers(*load.output_tokens, endpoint=True))
        if prompt.messages:
            fields.setdefault("messages", chat_turns(prompt.messages))
        elif prompt.text and load.chat_template:
            fields.setdefault("messages", chat_turns([("user", prompt.text)]))
        elif not prompt.is_chat:
            fields.setdefault("prompt", prompt.text)
        fields = self.salt.tagged(fields, self._tokenizer.encode)
        ids = self._ids_of(fields)
        if load.prompt_format == "ids":
            if not ids:
                message = (
                    f"{self._tokenizer.name} cannot turn these prompts into ids. Use prompt_format=text."
                )
                raise Failure(Status.BAD_PROMPTS, message)
            fields |= {"prompt": ids}
            fields.pop("messages", None)
        return self.with_body(fields, len(ids), output)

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
        whole = self.load.prompt_format == "ids" or all(isinstance(m.get("content"), str) for m in messages)
        if whole and tokenizer.has_template and (turns := text_turns(messages)):
            with suppress(Failure):  # the server may have been given another template
                return tokenizer.encode(tokenizer.chat(turns))
        return []

    def _request(self, draws: Draws, max_tokens: int) -> RequestSpec:
        draws = self.salt.drawn(draws)
        load, (prompt, length) = self.load, self._prompts.make(draws)
        if not self._chat:
            return self.with_body({"prompt": prompt}, length, max_tokens)
        content: Any = prompt
        if load.images:
            pixels = np.random.default_rng(draws[-_PIXEL_SEEDS:])
            images = [image_part(pixels, *load.image_size) for _ in range(load.images)]
            content, length = [*images, {"type": "text", "text": prompt}], 0
        return self.with_body({"messages": [{"role": "user", "content": content}]}, length, max_tokens)

    def with_body(self, fields: dict[str, Any], length: int, max_tokens: int) -> RequestSpec:
        """Lays `load.body` over a request's own fields."""
        content = _merged(fields, self._body)
        content |= self.salt.fields(content)
        own_limit = content.pop("max_tokens", None)
        if self._body.get("max_tokens"):
            content.pop("max_completion_tokens", None)
        max_tokens = content.get("max_completion_tokens") or own_limit or max_tokens
        altered = any(content.get(key) is not None for key in content.keys() & CHANGE_THE_PROMPT)
        return RequestSpec(content, 0 if altered else length, max_tokens)


def _random_prompts_are_chats(load: Load, tokenizer: Tokenizer) -> bool:
    """Warm-ups for a file go where its requests go, because a gateway may have no other route."""
    if load.file and load.file.kind == "prompts":
        return load.chat_template or load.file.chats == len(load.file.prompts)
    return load.api == "chat" or (load.chat_template and not tokenizer.has_template)


def _merged(fields: dict[str, Any], body: dict[str, Any]) -> dict[str, Any]:
    """A mapping such as `chat_template_kwargs` keeps the keys that `body` does not set."""
    both = [key for key in body if isinstance(body[key], dict) and isinstance(fields.get(key), dict)]
    return fields | body | {key: fields[key] | body[key] for key in both}


def seed_of(load: Load, repeat: int) -> int:
    shape = (load.input_tokens, load.output_tokens, load.concurrency, load.request_rate, load.num_requests)
    kind = (load.api, load.prompt_format, load.chat_template, load.shared_prefix_tokens, load.trace_speed)
    return int(digest(shape, kind, load.seed, repeat), 16)


def _draw(random: np.random.Generator, count: int) -> Draws:
    return random.integers(2**32, size=count, dtype=np.uint32)
