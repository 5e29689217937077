"""Makes the requests of a point that has no fixed count, a batch at a time, and never repeats a prompt."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, chain, count, islice, pairwise
from math import ceil
from typing import IO

import numpy as np
from msgspec import structs

from sweep.core.errors import Failure
from sweep.core.status import Status
from sweep.core.tokenizer import Tokenizer
from sweep.load.sources.request_feed import SpooledRequest
from sweep.load.sources.spool import Spool
from sweep.load.workloads import RequestMaker, RequestSpec
from sweep.model import Load, digest
from sweep.model.load import OPEN_LOOP_S

_BATCH_TOKENS = 65_536
_BATCH_REQUESTS = (4, 256)  # the fewest and the most, unless the concurrency or the rate calls for more
_BATCH_S = 2
_EARLY_BATCHES = 5  # most steady points need no more
_PROMPTS, _GAPS = 100, 101  # each has its own random numbers


class EndlessRequests(RequestMaker):
    """Random requests go on for ever, and a file's end with the file."""

    def specs(self) -> Iterator[RequestSpec]:
        load, random, users = self.load, self._random(_PROMPTS), self.load.concurrency or 1
        blocks = (self._random_requests(load, load.shared_prefixes * 256, random) for _ in count())
        # Skipping one starts the requests that follow the ramp on a whole pair of lengths.
        specs = self.timed() if load.file else islice(chain.from_iterable(blocks), users % 2, None)
        return _out_of_step(specs, users) if load.measure == "steady" and not load.request_rate else specs

    def schedule_s(self) -> Iterator[float] | None:
        if rate := self.load.request_rate:
            return accumulate(self._gaps_s(rate), initial=0.0)
        return iter(self.due_times_s() or ()) if self.load.trace_speed else None

    def _lengths(self, bounds: tuple[int, int], count: int, random: np.random.Generator) -> list[int]:
        """Each length is followed by its mirror image, so that even a short window has the right mean."""
        drawn = super()._lengths(bounds, count // 2, random)
        return [length for one in drawn for length in (one, sum(bounds) - one)]

    def _gaps_s(self, rate: float) -> Iterator[float]:
        """As in a counted point, each minute's arrivals add up to exactly the rate."""
        random, size = self._random(_GAPS), ceil(rate * min(self.load.duration_s or OPEN_LOOP_S, OPEN_LOOP_S))
        while True:
            gaps = random.exponential(size=size) if self.load.arrival == "poisson" else np.ones(size)
            yield from (gaps / gaps.mean() / rate).tolist()


class Supply:
    """Encodes requests into `file`. The first batches are made at once, and the rest as they are needed."""

    def __init__(self, file: IO[bytes], load: Load, repeat: int, model: str, tokenizer: Tokenizer) -> None:
        self._file, self._load, self._model = file, load, model
        # Points that differ only in these settings must not find each other's prompts in a prefix cache.
        seed = int(digest(load.seed, load.measure, load.duration_s, load.tolerance, load.limits), 16)
        maker = EndlessRequests(replace(load, seed=seed), repeat, tokenizer)
        self._specs, self._schedule_s = islice(maker.specs(), load.num_requests), maker.schedule_s()
        by_length = np.clip(_BATCH_TOKENS // (load.input_tokens or (0, 1024))[1], *_BATCH_REQUESTS)
        self.batch = max(int(by_length), load.concurrency or 0, ceil((load.request_rate or 0) * _BATCH_S))
        self._made = 0
        self._ready = self._make(load.num_requests if load.trace_speed else _EARLY_BATCHES * self.batch)

    @property
    def exhausted(self) -> bool:
        return not self._ready and self._made == self._load.num_requests

    def take(self) -> list[SpooledRequest]:
        made, self._ready = self._ready or self._make(self.batch), []
        return made

    def _make(self, size: int) -> list[SpooledRequest]:
        due_s = list(islice(self._schedule_s, size)) if self._schedule_s else None
        with writing_prompts():
            spool = Spool(self._file, islice(self._specs, size), self._load, self._model, due_s)
        self.path, first = spool.path, self._made
        self._made += len(spool.requests)
        requests = (structs.replace(request, index=first + request.index) for request in spool.requests)
        return list(zip(requests, pairwise(spool.offsets), strict=True))


@contextmanager
def writing_prompts() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Cannot write the prompts to {tempfile.gettempdir()}: {error}"
        raise Failure(Status.SETUP_FAILED, message) from None


def _out_of_step(specs: Iterator[RequestSpec], users: int) -> Iterator[RequestSpec]:
    """Shortens each user's first reply by a different amount, so that their next requests are spread out.

    The longest goes first. Otherwise the first users would be back while the last were still queueing.
    """
    for user, spec in enumerate(islice(specs, users)):
        yield spec._replace(max_tokens=ceil(spec.max_tokens * (users - user - 0.5) / users))
    yield from specs
