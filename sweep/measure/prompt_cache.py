"""Keeps a point from measuring a prefix cache that already held its prompts."""

import secrets
from collections.abc import Callable
from dataclasses import replace

import pyarrow as pa

from sweep.analysis.validity import MIN_COMPUTED, Flaw
from sweep.core.tokenizer import Tokenizer
from sweep.model import Load, Point
from sweep.workloads.base import workload_of
from sweep.workloads.random import RandomPrompts

_SALT_DIGITS = 9  # a fixed count of digits makes a fixed count of tokens, for most tokenizers
_PROBE_TOKENS = (512, 512)  # several blocks of any engine's cache

_NOT_RESET = Flaw("The prefix cache could not be reset, and may have held these prompts.", may_pass=True)

HitsOf = Callable[[Point], float | None]  # sends a point, and gives None if it failed or nothing counts hits


class PromptCache:
    """What is known of one boot's prefix cache. An endpoint's, or an external store, may hold any prompt."""

    def __init__(self, tokenizer: Tokenizer, hits_of: HitsOf | None) -> None:
        """`hits_of` is None for a server whose engine is not known."""
        self._tokenizer, self._hits_of = tokenizer, hits_of
        self._sent: set[object] = set()
        self._can_be_emptied = True  # until a reset fails, or is seen to leave prompts behind
        self._obeys_cache_salt: bool | None = None

    def needs_salt(self, point: Point) -> bool:
        if point.load.settings.prompt_salt or point.server.simulated:
            return False
        return point.server.shares_its_cache or (not self._can_be_emptied and self._may_hold(point))

    def salted(self, point: Point) -> Load:
        """The point's load, with prompts that are new to the server if they would otherwise not be."""
        load = point.load
        if self.needs_salt(point):
            load = load.with_settings(prompt_salt=_new_salt())
        if not (load.settings.salt and workload_of(load).has_own_text):
            return load
        if self._obeys_cache_salt is None:
            self._obeys_cache_salt = bool(point.server.url) and self._try_cache_salt(point)
        return replace(load, sends_cache_salt=self._obeys_cache_salt)

    def flaws(self, point: Point, sent: Load, requests: pa.Table, was_reset: bool, hits: float) -> list[Flaw]:
        """Call it after each point. Hits on prompts that we know to be new are the server's own affair."""
        if sent.settings.prompt_salt != point.load.settings.prompt_salt or not self._may_hold(point):
            flaws = []
        elif was_reset or point.server.shares_its_cache:
            flaws = self._held_already(point, requests, hits)
        else:
            flaws = [_NOT_RESET]
        self._sent.add(_prompts_of(point))
        self._can_be_emptied &= was_reset and not flaws
        return flaws

    def _may_hold(self, point: Point) -> bool:
        """Whether the server has perhaps seen this point's prompts, unless they are given a new salt."""
        if point.server.shares_its_cache:
            return True
        return bool(point.server.prefix_cache) and _prompts_of(point) in self._sent

    def _try_cache_salt(self, point: Point) -> bool:
        """An older engine or a gateway may drop the field without a word.

        So this sends one prompt twice with one `cache_salt`, and then with another, which must not find it.
        """
        if self._hits_of is None:
            return False
        workload, salt, hits = workload_of(point.load), _new_salt(), []
        api = "chat" if "chat" in workload.routes else "completions"
        for letter in "aab":
            body = workload.body | {"cache_salt": salt + letter}
            probe = RandomPrompts.model_construct(
                api=api, prompt_salt=salt, body=body, headers=workload.headers
            )
            load = Load(probe, _PROBE_TOKENS, (1, 1), num_requests=1, concurrency=1)
            hits.append(self._hits_of(replace(point, load=load)))
        first, repeated, other = hits
        # With no hit even for the repeated prompt, the cache is off and any prompt is as good as new.
        return repeated is not None and (other or 0) <= max(first or 0, repeated / 4)

    def _held_already(self, point: Point, requests: pa.Table, hits: float) -> list[Flaw]:
        """Finds whether the cache held more of the prompts than the point's own requests put there."""
        if not hits:
            return []
        rows = requests.drop_columns("itl_ms").to_pylist()
        workload, answered = workload_of(point.load), [row for row in rows if row["status"] == "ok"]
        total = sum(row["input_tokens"] for row in answered)
        template_tokens = self._tokenizer.template_tokens if workload.templated else 0
        new = workload.new_tokens(point, answered, template_tokens)
        if not new or total - hits >= MIN_COMPUTED * new:
            return []
        reason = (
            f"The prefix cache already held prompts of this point ({min(hits / total, 1):.0%} of their "
            "tokens were hits), so TTFT and throughput are the cache's."
        )
        if workload.prompt_salt:
            return [Flaw(f"{reason} Leave load.prompt_salt out, and each measurement gets new prompts.")]
        return [Flaw(reason, may_pass=True)]


def _new_salt() -> str:
    lowest = 10 ** (_SALT_DIGITS - 1)
    return str(lowest + secrets.randbelow(9 * lowest))


def _prompts_of(point: Point) -> object:
    """Equal for points whose prompts may be. Any two sets of the user's own text may overlap."""
    return "own text" if workload_of(point.load).has_own_text else point.load.seed(point.sample)
