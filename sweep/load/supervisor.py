"""Looks after a point that has no fixed count while it runs: it keeps the prompts coming, and ends it.

This work is done beside the client processes, so that none of it delays the loop that times the streams.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from math import ceil, inf

import numpy as np

from sweep.load.settling import EndedRequests, Estimate, Progress, TokenCounts, estimate
from sweep.load.sources import Channels, Request, RequestFeed, RequestSpec, Spool, SpooledRequest
from sweep.load.summary import Numbers
from sweep.model import Load

_BATCH_TOKENS = 65_536
_BATCH_REQUESTS = (4, 256)  # the fewest and the most, unless the concurrency or the rate calls for more
_BATCH_S = 2
_EARLY_BATCHES = 5  # most steady points need no more
_BATCHES_AHEAD = 4


def out_of_step(specs: Iterator[RequestSpec], load: Load) -> Iterator[RequestSpec]:
    """Shortens the first reply of each user of a steady point, so that their next requests are spread out.

    The longest goes first. Otherwise the first users would be back while the last were still queueing.
    """
    users = (load.concurrency or 1) if load.is_steady and not load.request_rate else 0
    for user, spec in enumerate(islice(specs, users)):
        yield spec._replace(max_tokens=ceil(spec.max_tokens * (users - user - 0.5) / users))
    yield from specs


class Supervisor:
    """It encodes the first batches of requests at once, and the rest as they are needed."""

    def __init__(
        self, load: Load, spool: Spool, specs: Iterator[RequestSpec], due_times_s: Iterator[float] | None
    ) -> None:
        self._load, self._spool, self._due_times_s = load, spool, due_times_s
        self._specs = islice(out_of_step(specs, load), load.num_requests)
        by_length = np.clip(_BATCH_TOKENS // (load.input_tokens or (0, 1024))[1], *_BATCH_REQUESTS)
        self._batch = max(int(by_length), load.concurrency or 0, ceil((load.request_rate or 0) * _BATCH_S))
        self._made = self._offered = 0
        self._stopped = False
        self._too_long: list[Request] = []
        self.estimate: Estimate | None = None
        self._ready = self._make(load.num_requests if load.is_paced else _EARLY_BATCHES * self._batch)

    @contextmanager
    def feeding(self, processes: int, context: int | None) -> Iterator[RequestFeed]:
        """Give this source to the load generator, and call `attend` several times a second meanwhile."""
        self._processes, self._context = processes, context
        with closing(Channels.create()) as self._channels:
            self._feed = RequestFeed(self._channels, self._spool, self._load)
            self._offer_more(sent=0)
            if not self._load.is_steady:
                self._channels.orders.add([(self._load.settings.duration_s or inf, inf)])
            yield self._feed

    def ran_out(self, sent: int) -> bool:
        """Whether a point that sent so many requests ended for lack of more."""
        return self._exhausted and sent >= self._offered and not self._stopped

    def over_context(self, sent: int) -> list[Request]:
        """The requests that were passed over for their length, in a point that sent so many."""
        return [one for skipped, one in enumerate(self._too_long) if one.index - skipped <= sent]

    def attend(self) -> None:
        progress = self._channels.progress.so_far()
        reports = [progress[progress[:, 0] == rank, 1:] for rank in range(self._processes)]
        if self._stopped or not all(map(len, reports)):
            return
        sent = int(sum(report[-1, -1] for report in reports))
        if self.ran_out(sent):  # the drain has begun, so the last estimate stands
            return
        if self._load.is_steady:
            ended = EndedRequests(*self._channels.ends.so_far().T)
            so_far = Progress(_token_counts(reports), ended, self._channels.gaps.so_far())
            self.estimate = estimate(self._load, so_far)
        if self.estimate and self.estimate.over:
            self._channels.orders.add([(0, inf)])
            self._stopped = True
        else:
            self._offer_more(sent)

    @property
    def _exhausted(self) -> bool:
        return not self._ready and self._made == self._load.num_requests

    def _make(self, count: int) -> list[SpooledRequest]:
        made = self._spool.add(islice(self._specs, count), self._due_times_s, self._made)
        self._made += len(made)
        return made

    def _offer_more(self, sent: int) -> None:
        while self._offered < sent + _BATCHES_AHEAD * self._batch and not self._exhausted:
            made, self._ready = self._ready or self._make(self._batch), []
            fitting = [request for request in made if request.fits(self._context)]
            self._too_long += [request for request in made if not request.fits(self._context)]
            self._feed.offer(fitting)
            self._offered += len(fitting)
            if self._exhausted:
                self._channels.orders.add([(inf, self._offered)])


def _token_counts(reports: Sequence[Numbers]) -> TokenCounts:
    """Adds up the processes' running totals, until the time that they have all reached."""
    times_s = min(reports, key=lambda report: report[-1, 0])[:, 0]
    totals = ([np.interp(times_s, one[:, 0], one[:, column]) for one in reports] for column in (1, 2, 3))
    return TokenCounts(times_s, *(np.sum(total, axis=0) for total in totals))
