"""How far apart the log-probabilities are that two servers, or two passes of one, gave after the same text.

docs/reference/evals.md explains the method, and docs/benchmarks.md has the figures behind the limits.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from sweep.analysis.rows import grouped

MAX_DRIFT = 0.003  # nats; a change of this size is put down to rounding, however steady the baseline is
TIMES_OWN_VARIATION = 4
_LEAST_PROBABILITY = 1e-6  # stands for zero, so that one token cannot make a mean infinite

Continuation = Mapping[str, Any]  # a row of `answers/`
Distribution = Mapping[str, float]  # the log-probabilities of the likeliest tokens
Probabilities = dict[str, float]


@dataclass(frozen=True)
class Place:
    """One choice of a next token, which both sides made after the same text."""

    prompt: str
    written: Sequence[str]  # the tokens since the prompt
    phase: str
    before: Distribution
    after: Distribution
    top_changed: bool

    @property
    def path(self) -> str:
        """The first token comes out of the prompt's own forward pass."""
        stage = "decode" if self.written else "prefill"
        return f"{stage}, alone" if self.phase == "serial" else f"{stage}, in a batch"

    @cached_property
    def divergence(self) -> float:
        return kl_divergence(self.before, self.after)


@dataclass(frozen=True)
class Divergence:
    places: Sequence[Place]

    @cached_property
    def mean(self) -> float:
        return fmean(place.divergence for place in self.places) if self.places else 0

    @cached_property
    def top_changes(self) -> float:
        return fmean(place.top_changed for place in self.places) if self.places else 0

    @cached_property
    def paths(self) -> dict[str, "Divergence"]:
        found = grouped(self.places, lambda place: place.path)
        return {path: Divergence(found[path]) for path in sorted(found, reverse=True)}

    def worst(self, count: int) -> list[Place]:
        """At most one place of each prompt, as its passes and its neighbouring tokens tell the same story."""
        by_prompt: dict[str, Place] = {}
        for place in sorted(self.places, key=lambda place: -place.divergence):
            by_prompt.setdefault(place.prompt, place)
        return [place for place in by_prompt.values() if place.divergence][:count]


@dataclass(frozen=True)
class Drift:
    """A candidate against its baseline. Each path is judged by itself, as each has kernels of its own."""

    whole: Divergence
    own: Divergence  # the baseline's, alone against in a batch
    max_drift: float
    tokenized_alike: bool

    @property
    def limit(self) -> float:
        return max(self.max_drift, TIMES_OWN_VARIATION * self.own.mean)

    @property
    def size(self) -> float:
        return max(found.mean for found in self.whole.paths.values())

    @property
    def paths_beyond_limit(self) -> list[str]:
        """The worst first."""
        beyond = {path: found.mean for path, found in self.whole.paths.items() if found.mean > self.limit}
        return sorted(beyond, key=beyond.__getitem__, reverse=True)


def drift_of(before: Sequence[Continuation], after: Sequence[Continuation], max_drift: float) -> Drift | None:
    """Compares each pass of one server with the same pass of another. None if they share no prompt."""
    pairs = list(_pairs(before, after, "phase", "text"))
    counts = ((old["prompt_tokens"], new["prompt_tokens"]) for old, new in pairs)
    tokenized_alike = all(old == new for old, new in counts if old and new)
    return Drift(_divergence(pairs), own_variation(before), max_drift, tokenized_alike) if pairs else None


def has_logprobs(row: Mapping[str, Any]) -> bool:
    """Whether an eval's row is one of `drift` that ran to its end."""
    return row.get("own_divergence") is not None


def own_variation(answers: Sequence[Continuation]) -> Divergence:
    """What batching alone does: one server's replies in a batch, against those that it gave alone."""
    phases = grouped(answers, lambda answer: answer["phase"])
    return _divergence(_pairs(phases.get("serial", ()), phases.get("batch", ()), "text"))


def kl_divergence(before: Distribution, after: Distribution) -> float:
    """KL(before, after) in nats, over the tokens that either lists, and all the others as one.

    A token that one side does not list is given as much as it could have there, so this errs low.
    """
    old, new = ({token: math.exp(logprob) for token, logprob in side.items()} for side in (before, after))
    p, q = _filled(old, new), _filled(new, old)
    divergence = sum(p[token] * math.log(p[token] / q[token]) for token in p)
    return max(round(divergence, 12), 0)  # equal lists in another order must give zero


def _filled(own: Probabilities, other: Probabilities) -> dict[str | None, float]:
    """The probabilities of both sides' tokens by one side. None stands for the rest of the vocabulary."""
    guesses, rest = _guesses(own, other), max(1 - sum(own.values()), 0)
    others_rest = max(1 - sum(other.values()) - sum(_guesses(other, own).values()), 0)
    wanted = sum(guesses.values()) + others_rest
    share = rest / wanted if wanted > rest else 1
    filled: dict[str | None, float] = {None: rest - share * sum(guesses.values())}
    filled.update(own | {token: share * guess for token, guess in guesses.items()})
    total = sum(filled.values())
    return {token: max(probability / total, _LEAST_PROBABILITY) for token, probability in filled.items()}


def _guesses(own: Probabilities, other: Probabilities) -> Probabilities:
    """For the tokens that only the other side lists. None of them can be likelier than a listed one."""
    least = min(own.values())
    return {token: min(probability, least) for token, probability in other.items() if token not in own}


def _pairs(
    before: Iterable[Continuation], after: Iterable[Continuation], *shared: str
) -> Iterator[tuple[Continuation, Continuation]]:
    """A large batch has copies of a prompt. Each of the second side's is given one of the first's in turn."""

    def alike(answers: Iterable[Continuation]) -> dict[tuple[str, ...], list[Continuation]]:
        return grouped(
            (one for one in answers if one["tokens"]), lambda one: tuple(map(one.__getitem__, shared))
        )

    references = alike(before)
    for key, copies in alike(after).items():
        if found := references.get(key):
            yield from ((found[number % len(found)], copy) for number, copy in enumerate(copies))


def _divergence(pairs: Iterable[tuple[Continuation, Continuation]]) -> Divergence:
    return Divergence([place for before, after in pairs for place in _places(before, after)])


def _places(before: Continuation, after: Continuation) -> Iterator[Place]:
    """They end with the choice at which the two replies part. Later tokens follow different text."""
    steps = zip(
        before["tokens"], after["tokens"], before["top_logprobs"], after["top_logprobs"], strict=False
    )
    for step, (old, new, old_top, new_top) in enumerate(steps):
        yield Place(before["text"], before["tokens"][:step], after["phase"], old_top, new_top, old != new)
        if old != new:
            return
