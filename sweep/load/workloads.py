"""Makes a point's prompts and arrival times, at random or from a user's prompt file or trace."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sweep.load.random_prompts import Draws, IdPrompts, TextPrompts
from sweep.plan.values import TRACE_BLOCK_TOKENS, Load, Prompt, digest
from sweep.tokenizer import Tokenizer, chat_turns

_TIMED, _WARMUP, _TEST, _BLOCKS, _ARRIVALS = range(5)  # each has its own random numbers
_WARMUP_INPUT, _WARMUP_OUTPUT = 128, 16  # for a file, whose requests have no typical length
_MAX_TEST_INPUT, _MAX_TEST_OUTPUT = 256, 4


class RequestSpec(NamedTuple):
    """What a request asks for, before it is encoded."""

    content: dict[str, Any]  # "prompt" or "messages"
    input_tokens: int
    max_tokens: int


class RequestMaker:
    """Makes the requests of one point.

    Its random numbers are seeded by the load and the repeat. Two points therefore get different
    prompts, while the arms of one comparison get the same ones.
    """

    def __init__(self, load: Load, repeat: int, tokenizer: Tokenizer) -> None:
        self.load, self._tokenizer = load, tokenizer
        self._seed = seed_of(load, repeat)
        self._prompts: IdPrompts | TextPrompts
        if load.prompt_format == "ids":
            self._prompts = IdPrompts(tokenizer, load.chat_template)
        else:
            self._prompts = TextPrompts(tokenizer, load.chat_template, server_applies_it=load.api == "chat")

    def timed(self) -> Iterator[RequestSpec]:
        load, random = self.load, self._random(_TIMED)
        if load.file is None:
            return self._random_requests(load, load.num_requests, random)
        make = self._from_trace if load.file.kind == "trace" else self._from_prompt
        return (make(prompt, random) for prompt in load.file.prompts[: load.num_requests])

    def warmups(self) -> Iterator[RequestSpec]:
        """Warm-up prompts are always random, so that they put no timed prompt in a prefix cache."""
        load = replace(self.load, shared_prefix_tokens=0)
        if load.file:
            load = replace(load, input_tokens=(_WARMUP_INPUT,) * 2, output_tokens=(_WARMUP_OUTPUT,) * 2)
        return self._random_requests(load, load.warmup_requests, self._random(_WARMUP))

    def test_request(self) -> RequestSpec:
        """Makes one short request of the same form as the timed ones."""
        inputs, outputs = self.load.input_tokens, self.load.output_tokens
        draws = _draw(self._random(_TEST), min(inputs[1], _MAX_TEST_INPUT) if inputs else _WARMUP_INPUT)
        return self._request(draws, min(outputs[1], _MAX_TEST_OUTPUT) if outputs else 1)

    def due_times_s(self) -> list[float] | None:
        """Returns when each timed request is due, or None in a closed loop, which has no schedule."""
        load = self.load
        if load.file and load.trace_speed:
            times = [prompt.at_ms or 0 for prompt in load.file.prompts[: load.num_requests]]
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

    def _random_requests(self, load: Load, count: int, random: np.random.Generator) -> Iterator[RequestSpec]:
        assert load.input_tokens and load.output_tokens
        inputs = random.integers(*load.input_tokens, size=count, endpoint=True)
        outputs = random.integers(*load.output_tokens, size=count, endpoint=True)
        for index, (length, output) in enumerate(zip(inputs.tolist(), outputs.tolist(), strict=True)):
            draws = _draw(random, length)
            if shared := load.shared_prefix_tokens:
                draws[:shared] = _draw(self._random(_BLOCKS, index % load.shared_prefixes), shared)
            yield self._request(draws, output)

    def _from_trace(self, line: Prompt, random: np.random.Generator) -> RequestSpec:
        """Makes a prompt in which equal hash ids give equal blocks of tokens."""
        assert line.input_tokens and line.output_tokens
        draws = _draw(random, line.input_tokens)
        for start, hash_id in zip(range(0, len(draws), TRACE_BLOCK_TOKENS), line.hash_ids, strict=False):
            block = draws[start : start + TRACE_BLOCK_TOKENS]
            block[:] = _draw(self._random(_BLOCKS, hash_id), TRACE_BLOCK_TOKENS)[: len(block)]
        output = self.load.output_tokens[1] if self.load.output_tokens else line.output_tokens
        return self._request(draws, output)

    def _from_prompt(self, prompt: Prompt, random: np.random.Generator) -> RequestSpec:
        load, tokenizer = self.load, self._tokenizer
        assert load.output_tokens
        output = prompt.output_tokens or int(random.integers(*load.output_tokens, endpoint=True))
        messages = prompt.messages or (("user", prompt.text or ""),)
        templated = load.chat_template or prompt.text is None
        text = tokenizer.chat(messages) if templated else messages[0][1]
        if load.prompt_format == "ids":
            ids = tokenizer.encode(text, special=not templated)
            return RequestSpec({"prompt": ids}, len(ids), output)
        if templated:
            return RequestSpec({"messages": chat_turns(messages)}, len(tokenizer.encode(text)), output)
        return RequestSpec({"prompt": text}, len(tokenizer.encode(text, special=True)), output)

    def _request(self, draws: Draws, max_tokens: int) -> RequestSpec:
        prompt, length = self._prompts.make(draws)
        if self.load.api == "chat" and isinstance(prompt, str):
            return RequestSpec({"messages": chat_turns([("user", prompt)])}, length, max_tokens)
        return RequestSpec({"prompt": prompt}, length, max_tokens)


def seed_of(load: Load, repeat: int) -> int:
    shape = (load.input_tokens, load.output_tokens, load.concurrency, load.request_rate, load.num_requests)
    kind = (load.api, load.prompt_format, load.chat_template, load.shared_prefix_tokens, load.trace_speed)
    return int(digest(shape, kind, load.seed, repeat), 16)


def _draw(random: np.random.Generator, count: int) -> Draws:
    return random.integers(2**32, size=count, dtype=np.uint32)
