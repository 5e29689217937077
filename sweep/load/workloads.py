"""Turns a Load into requests: random, a user's prompts, or a trace."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sweep.load.random_prompts import Draws, IdPrompts, TextPrompts
from sweep.load.tokenizer import Messages, Tokenizer
from sweep.plan.values import TRACE_BLOCK_TOKENS, Load, Prompt, digest

_TIMED, _WARMUP, _PROBE, _BLOCKS, _ARRIVALS = range(5)
_WARMUP_TOKENS = (128, 16)  # in and out, where a file gives no typical length
_PROBE_TOKENS = (256, 4)


@dataclass(frozen=True)
class Request:
    content: dict[str, Any]  # "prompt" or "messages"
    input_tokens: int
    max_tokens: int


class Workload:
    """Seeded by the load and the repeat, so prompts differ among points and match between arms."""

    def __init__(self, load: Load, repeat: int, tokenizer: Tokenizer) -> None:
        self.load, self._tokenizer = load, tokenizer
        self._seed = seed_of(load, repeat)
        self._maker: IdPrompts | TextPrompts
        if load.prompt_format == "ids":
            self._maker = IdPrompts(tokenizer, load.chat_template)
        else:
            self._maker = TextPrompts(tokenizer, load.chat_template, server_applies_it=load.api == "chat")

    def timed(self) -> Iterator[Request]:
        load, random = self.load, self._random(_TIMED)
        if load.file is None:
            return self._random_requests(load, load.num_requests, random)
        make = self._from_trace if load.file.kind == "trace" else self._from_prompt
        return (make(prompt, random) for prompt in load.file.prompts[: load.num_requests])

    def warmups(self) -> Iterator[Request]:
        """Always random, so that they leave none of the timed prompts in a cache."""
        inputs, outputs = ((length, length) for length in _WARMUP_TOKENS)
        load = replace(self.load, shared_prefix_tokens=0)
        if load.file:
            load = replace(load, input_tokens=inputs, output_tokens=outputs)
        return self._random_requests(load, load.warmup_requests, self._random(_WARMUP))

    def probe(self) -> Iterator[Request]:
        length = (
            min(self.load.input_tokens[1], _PROBE_TOKENS[0]) if self.load.input_tokens else _WARMUP_TOKENS[0]
        )
        output = min(self.load.output_tokens[1], _PROBE_TOKENS[1]) if self.load.output_tokens else 1
        yield self._request(_draw(self._random(_PROBE), length), output)

    def schedule(self) -> NDArray[np.float64] | None:
        """When each timed request is due, in seconds; None in a closed loop."""
        load = self.load
        if load.file and load.trace_speed:
            times = np.array([prompt.at_ms for prompt in load.file.prompts[: load.num_requests]], dtype=float)
            return np.asarray((times - times[0]) / 1000 / load.trace_speed)
        if load.request_rate is None:
            return None
        gaps = np.ones(load.num_requests - 1)
        if load.arrival == "poisson" and len(gaps):
            gaps = self._random(_ARRIVALS).exponential(size=len(gaps))
            gaps /= gaps.mean()  # or else a short run's own rate would be off by several percent
        return np.concatenate(([0], np.cumsum(gaps))) / load.request_rate

    def _random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, *purpose])

    def _random_requests(self, load: Load, count: int, random: np.random.Generator) -> Iterator[Request]:
        assert load.input_tokens and load.output_tokens
        inputs = random.integers(*load.input_tokens, size=count, endpoint=True)
        outputs = random.integers(*load.output_tokens, size=count, endpoint=True)
        for index, (length, output) in enumerate(zip(inputs.tolist(), outputs.tolist(), strict=True)):
            draws = _draw(random, length)
            if shared := load.shared_prefix_tokens:
                draws[:shared] = _draw(self._random(_BLOCKS, index % load.shared_prefixes), shared)
            yield self._request(draws, output)

    def _from_trace(self, line: Prompt, random: np.random.Generator) -> Request:
        assert line.input_tokens and line.output_tokens
        draws = _draw(random, line.input_tokens)
        for start, hash_id in zip(range(0, len(draws), TRACE_BLOCK_TOKENS), line.hash_ids, strict=False):
            block = draws[start : start + TRACE_BLOCK_TOKENS]
            block[:] = _draw(self._random(_BLOCKS, hash_id), TRACE_BLOCK_TOKENS)[: len(block)]
        return self._request(
            draws, self.load.output_tokens[1] if self.load.output_tokens else line.output_tokens
        )

    def _from_prompt(self, prompt: Prompt, random: np.random.Generator) -> Request:
        load, tokenizer = self.load, self._tokenizer
        assert load.output_tokens
        output = prompt.output_tokens or int(random.integers(*load.output_tokens, endpoint=True))
        messages = prompt.messages or (("user", prompt.text or ""),)
        templated = load.chat_template or prompt.text is None
        text = tokenizer.chat(messages) if templated else messages[0][1]
        if load.prompt_format == "ids":
            ids = tokenizer.encode(text, special=not templated)
            return Request({"prompt": ids}, len(ids), output)
        if templated:
            return Request(_chat_content(messages), len(tokenizer.encode(text)), output)
        return Request({"prompt": text}, len(tokenizer.encode(text, special=True)), output)

    def _request(self, draws: Draws, max_tokens: int) -> Request:
        prompt, length = self._maker.make(draws)
        if self.load.api == "chat" and isinstance(prompt, str):
            return Request(_chat_content([("user", prompt)]), length, max_tokens)
        return Request({"prompt": prompt}, length, max_tokens)


def seed_of(load: Load, repeat: int) -> int:
    shape = (load.input_tokens, load.output_tokens, load.concurrency, load.request_rate, load.num_requests)
    kind = (load.api, load.prompt_format, load.chat_template, load.shared_prefix_tokens, load.trace_speed)
    return int(digest(shape, kind, load.seed, repeat), 16)


def _draw(random: np.random.Generator, count: int) -> Draws:
    return random.integers(2**32, size=count, dtype=np.uint32)


def _chat_content(messages: Messages) -> dict[str, Any]:
    return {"messages": [{"role": role, "content": content} for role, content in messages]}
