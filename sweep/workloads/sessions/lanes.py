"""The source for recorded sessions. Each lane plays one session at a time, with all its sub-agents."""

import re
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from sweep.load.sources import Request, RequestEnd, RequestSource
from sweep.model import Load
from sweep.workloads.sessions import Sessions
from sweep.workloads.sessions.prompts import PlayRequests
from sweep.workloads.sessions.recorded import Call, Place, Session

_OVERFLOW = re.compile(
    "context length|context size|maximum context|context_length_exceeded|prompt is too long", re.I
)
_RETRY_S = 0.0005
_MIN_OVERFLOWS, _OVERFLOWS_PER_LANE = 100, 10  # before a point in which nothing else happens is ended


class Play:
    """One playing of a session. It sends nothing itself, and is told when a call is sent and when it ends.

    `start` is how far into the session's recorded time it begins, as a fraction.
    """

    def __init__(self, session: Session, pause_scale: float, start: float = 0) -> None:
        self.session, self._pause_scale, self.in_flight = session, pause_scale, 0
        streams, start_s = session.streams, -inf
        if start:
            first_s = min(stream.calls[0].at_s for stream in streams)
            start_s = first_s + start * (max(stream.calls[-1].at_s for stream in streams) - first_s)
        # For each stream, how many calls have ended. That is also the turn that is in flight or comes next.
        self.turns = [bisect_left(each.calls, start_s, key=lambda call: call.at_s) for each in streams]
        self._timers: dict[int, float] = {}  # when each stream's pause is over
        self._joining: set[int] = set()  # those of them that also await another stream
        self._unspawned: dict[Place, list[int]] = defaultdict(list)
        for number, stream in enumerate(streams):
            if stream.spawned_by and not self.turns[number] and not self._has_ended(stream.spawned_by):
                self._unspawned[stream.spawned_by].append(number)
            else:
                self._pause(number, 0)

    @property
    def waiting(self) -> list[int]:
        """The streams that have started, have a call to come, and have none in flight."""
        return list(self._timers)

    @property
    def is_over(self) -> bool:
        return not (self._timers or self.in_flight)

    def next_due(self) -> tuple[float, int]:
        """The time at which the next call is due, and its stream."""
        free = ((at_s, stream) for stream, at_s in self._timers.items() if stream not in self._joining)
        return min(free, default=(inf, 0))

    def spawned_by(self, stream: int) -> list[int]:
        """The streams that this one's current call starts."""
        return self._unspawned.get((stream, self.turns[stream]), [])

    def rewind(self, stream: int) -> None:
        """Steps a waiting stream back, so that its last call can be sent again at once."""
        self.turns[stream] -= 1
        self._joining.discard(stream)

    def send(self, stream: int, now_s: float) -> None:
        del self._timers[stream]
        self.in_flight += 1
        self._spawn(stream, now_s, overlapping=True)

    def end(self, stream: int, now_s: float, overflowed: bool = False) -> None:
        """A prompt that overflows the context ends its stream, since the later ones would too."""
        self.in_flight -= 1
        self._spawn(stream, now_s, overlapping=False)
        self.turns[stream] += 1
        if overflowed:
            self._abandon(stream)
        self._pause(stream, now_s)
        for joined in [each for each in self._joining if not self._awaits_others(each)]:
            self._joining.remove(joined)
            self._timers[joined] = max(self._timers[joined], now_s)

    def restart_pauses(self, pause_scale: float, now_s: float = 0) -> None:
        self._pause_scale = pause_scale
        for stream in self._timers:
            self._pause(stream, now_s)

    def bring_forward(self, seconds: float) -> None:
        self._timers = {stream: at_s - seconds for stream, at_s in self._timers.items()}

    def _call(self, stream: int) -> Call:
        return self.session.streams[stream].calls[self.turns[stream]]

    def _pause(self, stream: int, now_s: float) -> None:
        if self.turns[stream] < len(self.session.streams[stream].calls):
            self._timers[stream] = now_s + self._pause_scale * self._call(stream).pause_s
            if self._awaits_others(stream):
                self._joining.add(stream)

    def _spawn(self, parent: int, now_s: float, overlapping: bool) -> None:
        for stream in self.spawned_by(parent):
            if self.session.streams[stream].overlaps == overlapping:
                self._pause(stream, now_s)

    def _abandon(self, stream: int) -> None:
        while self.turns[stream] < len(self.session.streams[stream].calls):
            for child in self.spawned_by(stream):
                self._abandon(child)
            self.turns[stream] += 1

    def _has_ended(self, call: Place) -> bool:
        return self.turns[call[0]] > call[1]

    def _awaits_others(self, stream: int) -> bool:
        return not all(map(self._has_ended, self._call(stream).awaits))


class Playing(NamedTuple):
    number: int
    play: Play
    requests: PlayRequests
    counted: dict[int, int]  # by stream: the tokens that the server found in its last prompt


@dataclass
class SentCall:
    """What the request table says of a call, beside its timings."""

    session: str
    play: int
    subagent: str | None
    turn: int
    ideal_cached_tokens: int
    cacheable_tokens: int | None  # None if it is the whole prompt, as the server counts it
    overflowed: bool = False


@dataclass
class _Lane:
    playing: Playing
    allowance: float = inf  # how many more calls it may send
    priming: deque[int] = field(default_factory=deque)  # the streams that have yet to repeat their last call


class SessionLanes(RequestSource):
    """It runs in one process, and keeps its state between runs. Begin a phase before each run."""

    def __init__(self, workload: Sessions, load: Load, plays: Iterator[Playing]) -> None:
        self._workload, self._load, self._plays = workload, load, plays
        self._lanes = [_Lane(each) for _, each in zip(range(load.concurrency or 1), plays, strict=False)]
        self._upcoming = next(plays, None)  # its first prompt is built while the others play
        for lane in self._lanes:
            play = lane.playing.play
            lane.priming.extend(stream for stream in play.waiting if play.turns[stream])
        self.expected_in_flight, self.max_failed_fraction = len(self._lanes), workload.max_failed_fraction
        self._in_flight: dict[int, tuple[int, int, bytes, bytes]] = {}  # lane, stream, body and headers
        self._due: list[tuple[float, int]] = []  # a heap of lanes, in which an outdated time is skipped
        self.calls: list[SentCall] = []  # of the current phase, by the index of their requests

    def begin_warm_up(self, calls_per_lane: int) -> None:
        """Streams that start in mid-session repeat their last call. Then lanes go on, with no pauses."""
        self._begin(0, calls_per_lane, max_tokens=1)
        self._stop_s = self._max_calls = inf

    def begin_measuring(self) -> None:
        self._begin(self._workload.pause_scale, inf, max_tokens=None)
        self._stop_s, self._max_calls = self._workload.duration_s or inf, self._load.num_requests
        self.planned_requests = 0 if self._workload.duration_s else self._load.num_requests
        for lane in range(len(self._lanes)):
            self._limit_idling([lane], 0, self._workload.max_session_idle_s)
        self._limit_idling(range(len(self._lanes)), 0, 0)

    def _begin(self, pause_scale: float, allowance: float, max_tokens: int | None) -> None:
        self._pause_scale, self._max_tokens = pause_scale, max_tokens
        self._due, self.calls, self._any_fit = [], [], False
        for number, lane in enumerate(self._lanes):
            lane.allowance = allowance
            lane.playing.play.restart_pauses(pause_scale)
            self._schedule(number)

    def next_request(self, now_s: float) -> Request | float:
        if now_s >= self._stop_s or len(self.calls) >= self._max_calls or self._nothing_fits:
            return inf
        while self._due:
            due_s, number = self._due[0]
            current_s, stream = self._next_due(number)
            if current_s != due_s:
                heappop(self._due)
            elif due_s > now_s:
                return min(due_s, self._stop_s)
            elif not self._lanes[number].playing.requests.is_ready(stream):
                return now_s + _RETRY_S
            else:
                heappop(self._due)
                return self._send(number, stream, due_s, now_s)
        return inf

    def body(self, request: Request) -> bytes:
        return self._in_flight[request.index][2]

    def headers(self, request: Request) -> bytes:
        return self._in_flight[request.index][3]

    def on_end(self, request: Request, end: RequestEnd) -> None:
        number, stream, *_ = self._in_flight.pop(request.index)
        lane, overflowed = self._lanes[number], self.expects(end)
        _, play, requests, counted = lane.playing
        self.calls[request.index].overflowed, counted[stream] = overflowed, end.input_tokens
        play.end(stream, end.at_s, overflowed)
        if overflowed:
            requests.prepare(stream, play.turns[stream])
        if play.is_over and self._upcoming:
            lane.playing, self._upcoming = self._upcoming, next(self._plays, None)
            lane.playing.play.restart_pauses(self._pause_scale, end.at_s)
        self._schedule(number)
        self._limit_idling([number], end.at_s, self._workload.max_session_idle_s)
        if not self._in_flight:
            self._limit_idling(range(len(self._lanes)), end.at_s, self._workload.max_idle_s)
        self._any_fit |= not overflowed

    def expects(self, end: RequestEnd) -> bool:
        """A call may outgrow the server's context. That ends its stream, as it would the agent's."""
        return bool(end.error and _OVERFLOW.search(end.error))

    @property
    def _nothing_fits(self) -> bool:
        """A timed point would otherwise send requests for an hour, as fast as the server refuses them."""
        refused = 0 if self._any_fit else len(self.calls) - len(self._in_flight)
        return self._stop_s < inf and refused > max(_MIN_OVERFLOWS, _OVERFLOWS_PER_LANE * len(self._lanes))

    def _next_due(self, number: int) -> tuple[float, int]:
        lane = self._lanes[number]
        if lane.priming:
            return 0, lane.priming[0]
        return lane.playing.play.next_due() if lane.allowance else (inf, 0)

    def _schedule(self, number: int) -> None:
        if (due_s := self._next_due(number)[0]) < inf:
            heappush(self._due, (due_s, number))

    def _send(self, number: int, stream: int, due_s: float, now_s: float) -> Request:
        lane = self._lanes[number]
        play_number, play, requests, counted = lane.playing
        if lane.priming:
            play.rewind(lane.priming.popleft())
        else:
            lane.allowance -= 1
        index, turn, session = len(self.calls), play.turns[stream], play.session
        spec, body = requests.take(stream, self._max_tokens)
        self._in_flight[index] = (number, stream, body, requests.headers(stream, turn))
        requests.prepare(stream, turn + 1)
        for child in play.spawned_by(stream):
            requests.prepare(child, 0)
        play.send(stream, now_s)
        self._schedule(number)
        call, size = session.streams[stream].calls[turn], session.block_tokens
        hits = call.ideal_hit_blocks * size if size else int(counted.get(stream, 0) * call.repeated_share)
        name, cacheable = session.streams[stream].subagent, call.blocks * size if size else None
        self.calls.append(SentCall(session.id, play_number, name, turn, hits, cacheable))
        inputs = call.input_tokens if spec.input_tokens else 0
        return Request(index, True, inputs, spec.max_tokens, due_s, spec.content.get("n") or 1)

    def _limit_idling(self, lanes: Sequence[int], now_s: float, limit_s: float) -> None:
        """If these lanes would all be idle for longer than the limit, shortens all their pauses alike."""
        plays = [self._lanes[number].playing.play for number in lanes]
        excess_s = min(now_s if play.in_flight else play.next_due()[0] for play in plays) - now_s - limit_s
        if 0 < excess_s < inf:
            for number, play in zip(lanes, plays, strict=True):
                play.bring_forward(excess_s)
                self._schedule(number)
