"""Looks after a point that has no fixed count while it runs: it keeps the prompts coming, and ends it.

This work is done beside the client processes, so that none of it delays the loop that times the streams.

docs/reference/measuring.md says when a steady point has been measured for long enough.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from enum import Enum, auto
from itertools import islice
from math import ceil, hypot, inf, sqrt
from typing import NamedTuple

import numpy as np

from sweep.columns.meaning import share_above, thin_percentiles
from sweep.load.sources import Channels, Request, RequestFeed, RequestSpec, Spool, SpooledRequest
from sweep.load.summary import Mask, Numbers, tpot_of
from sweep.model import Load

MAX_SECONDS, MAX_ROUNDS = 120, 12  # a point ends when it has passed both, unless it has a duration_s
OVERTIME = 3  # times that, for a point that would otherwise be invalid or have too few requests for a limit

_MIN_WINDOW_S = 1
_MIN_ROUNDS = 2
_FORGOTTEN = 0.2  # of the time so far, so that a slow start leaves the window in the end
_SLICES, _STUDENT_T = 8, 2.45  # the 95% quantile for a line through 8 values

_OPEN_RAMP_ROUNDS, _MIN_OPEN_ROUNDS, _MIN_OPEN_REQUESTS = 2, 4, 50
_MAX_LATENCY_GROWTH = 1.2  # from the first half of an open loop's window to the second
_SWAMPED = 0.6  # the share of the offered requests that were finished
_MIN_BACKLOG_GROWTH, _NOTICEABLE_S = 0.02, 0.05  # the first is in seconds of latency for each second
_SURE_BACKLOG_S = 1  # however long it took to grow, as on a server that is just short of the rate
_WAVE = 0.25  # the share of the users by which the queue for a first token swells
_CHANCE = 2.5  # times the root of the users is five standard deviations, if they are independent
_WAVE_FORGOTTEN, _MAX_WAVE_GROWTH = 0.5, 1.1

_DOUBT_IF_WITHIN = 0.05
_DOUBT_IF_OVER = 0.001  # stricter, because it is asked again after every few requests
_MIN_SAMPLES_FOR_A_MEAN = 20
_STANDARD_ERRORS = 3
_BATCH_TOKENS = 65_536
_BATCH_REQUESTS = (4, 256)  # the fewest and the most, unless the concurrency or the rate calls for more
_BATCH_S = 2
_EARLY_BATCHES = 5  # most steady points need no more
_BATCHES_AHEAD = 4


class Window(NamedTuple):
    start_s: float
    end_s: float

    @property
    def seconds(self) -> float:
        return self.end_s - self.start_s

    def holds(self, times_s: Numbers) -> Mask:
        return (times_s > self.start_s) & (times_s <= self.end_s)


class TokenCounts(NamedTuple):
    """The running totals at each of `times_s`. A prompt is counted when its first token arrives."""

    times_s: Numbers
    output_tokens: Numbers
    input_tokens: Numbers
    waiting: Numbers  # no total, but the requests that are waiting for a first token


class EndedRequests(NamedTuple):
    """Requests that have ended, with one value for each in every field."""

    ok: Numbers
    position: Numbers  # in the order of sending
    start_s: Numbers
    first_token_s: Numbers
    end_s: Numbers
    input_tokens: Numbers
    output_tokens: Numbers

    def where(self, kept: Mask) -> "EndedRequests":
        return EndedRequests(*(values[kept] for values in self))


class Progress(NamedTuple):
    """What a point has done so far."""

    tokens: TokenCounts
    ended: EndedRequests
    gaps: Numbers  # a sample of the gaps between chunks; each row is when one ended, and its length


class Estimate(NamedTuple):
    """What is known of the throughput at one moment."""

    window: Window
    error: float | None  # None while the window is too short to tell
    settled: bool
    over: bool  # whether the point should stop


def estimate(load: Load, progress: Progress) -> Estimate:
    tokens, rate, users = progress.tokens, load.request_rate, load.concurrency or 1
    now, duration_s = float(tokens.times_s[-1]), load.settings.duration_s
    ramp_s, rounds = _open_ramp(progress.ended, now) if rate else _closed_ramp(load, progress.ended)
    # How far the point is on its way to its time limit.
    spent = now / duration_s if duration_s else min(now / MAX_SECONDS, rounds / MAX_ROUNDS)
    out_of_time = spent >= (1 if duration_s else OVERTIME)
    window = Window(max(ramp_s, now * _FORGOTTEN), now)
    if window.seconds < _MIN_WINDOW_S:
        return Estimate(Window(0, now), None, False, out_of_time)

    in_a_wave = not rate and _swell(tokens, window) > max(_WAVE * users, _CHANCE * sqrt(users))
    if in_a_wave:  # the throughput changes slowly as a wave grows, so only its later part will last
        window = Window(max(ramp_s, now * _WAVE_FORGOTTEN), now)
    succeeded = progress.ended.where(progress.ended.ok == 1)
    inside = succeeded.where(window.holds(succeeded.end_s))
    if rate:
        error = _open_error(rate, window, tokens, inside)
        is_changing = _latency_grows(window, inside)
        offered = rate * window.seconds
        swamped = offered >= _MIN_OPEN_REQUESTS and len(inside.ok) < _SWAMPED * offered
        # More time would only lengthen an overloaded server's queue.
        if spent >= 1 or (swamped and rounds >= MAX_ROUNDS):
            out_of_time |= backlog_grows(succeeded.start_s, succeeded.first_token_s, succeeded.end_s)
    else:
        error = _closed_error(users, window, tokens, inside)
        is_changing = in_a_wave and (rounds < MAX_ROUNDS or _wave_grows(tokens, window))
    if error is None or error > load.settings.tolerance or is_changing:
        return Estimate(window, error, False, out_of_time)

    samples = _latencies(window, inside, progress.gaps)
    unclear = unclear_limits(load.limits, samples)
    too_few = unclear.keys() & thin_percentiles({name: len(values) for name, values in samples.items()})
    return Estimate(window, error, True, out_of_time or not unclear or (spent >= 1 and not too_few))


def backlog_grows(start_s: Numbers, first_token_s: Numbers, end_s: Numbers) -> bool:
    """Whether an open loop's later requests clearly took longer, as they do on an overloaded server."""
    if len(start_s) < 4:
        return False
    late = start_s > np.median(start_s)
    if late.sum() < 2:
        return False
    apart_s = start_s[late].mean() - start_s[~late].mean()
    ttft_s, e2el_s = first_token_s - start_s, end_s - start_s
    # Until the first replies have ended, any server is still filling up, and its later requests take longer.
    is_full = apart_s > e2el_s[start_s <= np.percentile(start_s, 10)].mean()
    for latencies in (ttft_s, e2el_s) if is_full else (ttft_s,):
        # The steps from one request to the next give the noise without the growth itself.
        noise = np.diff(latencies[np.argsort(start_s)]).std() * sqrt(2 / len(latencies))
        growth = latencies[late].mean() - latencies[~late].mean()
        slower = (_MAX_LATENCY_GROWTH - 1) * latencies[~late].mean()
        backlog_s = min(_MIN_BACKLOG_GROWTH * apart_s, _SURE_BACKLOG_S)
        if growth > max(4 * noise, slower, backlog_s, _NOTICEABLE_S):
            return True
    return False


def _swell(tokens: TokenCounts, window: Window) -> float:
    """How far the queue for a first token rose above its mean. Users that are in step make it swell."""
    waiting = tokens.waiting[window.holds(tokens.times_s)]
    return float(waiting.max() - waiting.mean()) if len(waiting) else 0


def _wave_grows(tokens: TokenCounts, window: Window) -> bool:
    middle_s = sum(window) / 2
    early, late = Window(window.start_s, middle_s), Window(middle_s, window.end_s)
    return _swell(tokens, late) > _MAX_WAVE_GROWTH * _swell(tokens, early)


def _closed_ramp(load: Load, ended: EndedRequests) -> tuple[float, float]:
    """Returns when every user's first request had ended, and how many rounds have passed."""
    users = load.concurrency or 1
    firsts = ended.end_s[ended.position < users]
    return float(firsts.max()) if len(firsts) == users else inf, len(ended.ok) / users


def _open_ramp(ended: EndedRequests, now: float) -> tuple[float, float]:
    """A round is taken from the earliest requests, because those of an overloaded server wait ever longer."""
    if not ended.ok.any():
        return inf, len(ended.ok)
    succeeded = ended.where(ended.ok == 1)
    early = succeeded.where(succeeded.start_s <= succeeded.end_s.min())
    round_s = float((early.end_s - early.start_s).mean())
    return _OPEN_RAMP_ROUNDS * round_s, now / round_s


def _closed_error(users: int, window: Window, tokens: TokenCounts, inside: EndedRequests) -> float | None:
    """Half the width of the 95% interval of the window's output throughput, as a fraction of it.

    Output slows whenever a prompt is being read, which explains most of how it varies from one slice of
    the window to the next. A line through the slices separates that from the server's own noise.
    """
    if len(inside.ok) < _MIN_ROUNDS * users:
        return None
    edges = np.linspace(*window, _SLICES + 1)
    outputs, inputs = (np.diff(np.interp(edges, tokens.times_s, totals)) for totals in tokens[1:3])
    if not (output := outputs.mean()):
        return None
    extra_inputs = inputs - inputs.mean()
    cost = max(-(extra_inputs @ outputs) / (extra_inputs @ extra_inputs), 0) if extra_inputs.any() else 0
    speeds = (outputs + cost * extra_inputs) / output
    noise = speeds.std(ddof=2) / sqrt(_SLICES)
    drift = abs(speeds[: _SLICES // 2].mean() - speeds[_SLICES // 2 :].mean())

    # The window may hold more or fewer prompts than its output accounts for, and they are only a sample.
    ratio = inside.input_tokens.sum() / inside.output_tokens.sum()
    ratios = (inside.input_tokens - ratio * inside.output_tokens) / inside.output_tokens.mean()
    weight = cost / (1 + cost * ratio)
    imbalance = weight * (inputs.mean() / output - ratio)
    sampling = weight * ratios.std(ddof=1) / sqrt(len(ratios))
    return float(max(hypot(_STUDENT_T * noise, 2 * sampling, imbalance), drift))


def _open_error(rate: float, window: Window, tokens: TokenCounts, inside: EndedRequests) -> float | None:
    """A server that keeps up delivers what it is offered, so the error is the distance from that."""
    count, latencies = len(inside.ok), inside.end_s - inside.start_s
    if count < _MIN_OPEN_REQUESTS or window.seconds < _MIN_OPEN_ROUNDS * latencies.mean():
        return None
    output = np.diff(np.interp(window, tokens.times_s, tokens.output_tokens))[0]
    return float(abs(output / (rate * window.seconds * inside.output_tokens.mean()) - 1))


def _latency_grows(window: Window, inside: EndedRequests) -> bool:
    latencies, late = inside.end_s - inside.start_s, inside.end_s > sum(window) / 2
    if late.all() or not late.any():
        return True
    return bool(latencies[late].mean() > _MAX_LATENCY_GROWTH * latencies[~late].mean())


def _latencies(window: Window, inside: EndedRequests, gaps: Numbers) -> dict[str, Numbers]:
    """The samples so far, in milliseconds, chosen as `WindowedRequests` will choose them."""
    begun, streamed = inside.where(window.holds(inside.start_s)), inside.where(inside.output_tokens > 1)
    ttft, e2el = streamed.first_token_s - streamed.start_s, streamed.end_s - streamed.start_s
    return {
        "ttft": 1000 * (begun.first_token_s - begun.start_s),
        "tpot": 1000 * tpot_of(ttft, e2el, streamed.output_tokens),
        "e2el": 1000 * (inside.end_s - inside.start_s),
        "itl": 1000 * gaps[window.holds(gaps[:, 0]), 1],
    }


class Side(Enum):
    WITHIN = auto()
    OVER = auto()
    UNCLEAR = auto()


def unclear_limits(limits: Iterable[tuple[str, float]], samples: Mapping[str, Numbers]) -> dict[str, int]:
    """The limits that these latencies neither clearly meet nor clearly miss, each with its count of samples.

    There are none if one is clearly missed, because that decides the point whatever the others say.
    """
    unclear = {}
    for metric, limit in limits:
        statistic, _, latency = metric.removesuffix("_ms").replace("token_pace", "tpot").partition("_")
        side = side_of(statistic, samples[latency], limit)
        if side is Side.OVER:
            return {}
        if side is Side.UNCLEAR:
            unclear[metric] = len(samples[latency])
    return unclear


def side_of(statistic: str, latencies: Numbers, limit: float) -> Side:
    """On which side of `limit` the samples show the statistic of all such requests to lie."""
    from scipy.special import bdtr, bdtrc  # slow to import, and most points have no limits

    count = len(latencies)
    if count and (share := share_above(statistic)):
        over = int((latencies > limit).sum())
        if bdtr(over, count, share) <= _DOUBT_IF_WITHIN:
            return Side.WITHIN
        return Side.OVER if bdtrc(over - 1, count, share) <= _DOUBT_IF_OVER else Side.UNCLEAR
    if count < _MIN_SAMPLES_FOR_A_MEAN:
        return Side.UNCLEAR
    if statistic == "std":
        latencies, limit = (latencies - latencies.mean()) ** 2, limit**2
    if abs(latencies.mean() - limit) < _STANDARD_ERRORS * latencies.std(ddof=1) / sqrt(count):
        return Side.UNCLEAR
    return Side.OVER if latencies.mean() > limit else Side.WITHIN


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
