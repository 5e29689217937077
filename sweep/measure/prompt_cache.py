"""Keeps a point from measuring a prefix cache that already held its prompts."""

import json
import secrets
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from os.path import commonprefix

import numpy as np
import pyarrow as pa

from sweep.analysis.validity import Flaw
from sweep.core.tokenizer import Tokenizer
from sweep.load.summary import numbers
from sweep.load.workloads import seed_of
from sweep.model import Load, Point
from sweep.model.load import NO_SALT

_SALT_DIGITS = 9  # a fixed count of digits makes a fixed count of tokens, for most tokenizers
_PROBE_TOKENS = (512, 512)  # several blocks of any engine's cache
_MIN_COMPUTED = 0.9  # of the prompt tokens that no earlier request of the point had
_TEXT_MARGIN = 0.5  # the share of a file's text that is new gives only a rough share of its tokens


class PromptHistory:
    """Which prompts one boot has been sent. An endpoint may have been sent any."""

    def __init__(self) -> None:
        self._sent: set[object] = set()
        self.can_be_emptied = True  # until a reset fails, or is seen to leave prompts behind

    def needs_salt(self, point: Point) -> bool:
        if point.load.prompt_salt or point.server.simulated:
            return False
        return bool(point.server.url) or (not self.can_be_emptied and self.may_hold(point))

    def may_hold(self, point: Point) -> bool:
        """Whether the server has perhaps seen this point's prompts, unless they are given a new salt."""
        if point.server.url:
            return True
        return bool(point.server.prefix_cache) and _prompts_of(point) in self._sent

    def add(self, point: Point) -> None:
        self._sent.add(_prompts_of(point))


def with_new_salt(load: Load) -> Load:
    lowest = 10 ** (_SALT_DIGITS - 1)
    return replace(load, prompt_salt=str(lowest + secrets.randbelow(9 * lowest)))


def stored_salt(load: Load) -> str | None:
    return None if load.prompt_salt == NO_SALT else load.prompt_salt


def cache_salt_works(like: Load, hits_of: Callable[[Load], float | None]) -> bool:
    """Sends one prompt twice with one `cache_salt`, and then with another, which must not find it."""
    is_chat = like.plays_sessions or like.chat_template or bool(like.file and like.file.chats)
    probe = Load(_PROBE_TOKENS, (1, 1), num_requests=1, concurrency=1, headers=like.headers)
    probe = with_new_salt(replace(probe, api="chat", chat_template=True) if is_chat else probe)
    bodies = (json.loads(like.body) | {"cache_salt": f"{probe.prompt_salt}{salt}"} for salt in "aab")
    first, repeated, other = (hits_of(replace(probe, body=json.dumps(body))) for body in bodies)
    # With no hit even for the repeated prompt, the cache is off and any prompt is as good as new.
    return repeated is not None and (other or 0) <= max(first or 0, repeated / 4)


def cached_prompts(hits: float, requests: pa.Table, load: Load, tokenizer: Tokenizer) -> list[Flaw]:
    """Finds whether the cache held more of the prompts than the point's own requests put there."""
    total, new = np.nansum(numbers(requests, "input_tokens")), hits and _new_tokens(requests, load, tokenizer)
    if not new or total - hits >= _MIN_COMPUTED * new:
        return []
    reason = (
        f"The prefix cache already held prompts of this point ({min(hits / total, 1):.0%} of their tokens "
        "were hits), so TTFT and throughput are the cache's."
    )
    if load.prompt_salt:
        return [Flaw(f"{reason} Leave load.prompt_salt out, and each measurement gets new prompts.")]
    return [Flaw(reason, may_pass=True)]


def _prompts_of(point: Point) -> object:
    """Equal for points whose prompts may be. Any two files of the user's own may overlap."""
    file = point.load.file
    return "a file's" if file and file.kind != "trace" else seed_of(point.load, point.server.repeat)


def _new_tokens(requests: pa.Table, load: Load, tokenizer: Tokenizer) -> float:
    """At least so many prompt tokens were in no earlier request of the point. It is 0 for sessions."""
    inputs = numbers(requests, "input_tokens")
    indices = np.array(requests["index"])[~np.isnan(inputs)].tolist()
    if load.plays_sessions or not indices:
        return 0
    templated = load.chat_template and tokenizer.has_template
    common = len(tokenizer.encode(tokenizer.chat([("user", "")]))) if templated else 0
    if not load.file:
        assert load.input_tokens
        return len(indices) * max(load.input_tokens[0] - load.shared_prefix_tokens - common, 0)
    lines = [load.file.prompts[index] for index in indices]
    if load.file.kind == "prompts":
        texts = sorted(json.dumps([line.text, line.messages, line.fields]) for line in lines)
        shared = sum(len(commonprefix(pair)) for pair in pairwise(texts))  # noqa: RUF071 - these are no paths
        own_tokens = max(float(np.nansum(inputs)) - common * len(lines), 0)
        return _TEXT_MARGIN * own_tokens * (1 - shared / sum(map(len, texts)))
    seen, total = set[int](), 0
    for line in lines:
        shared = load.trace_block_tokens * sum(block in seen for block in line.hash_ids)
        total += max((line.input_tokens or 0) - shared - common, 0)
        seen.update(line.hash_ids)
    return total
