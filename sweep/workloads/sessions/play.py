"""The order of events within one session: its pauses, and when its sub-agents start and are awaited."""

from bisect import bisect_left
from collections import defaultdict
from math import inf

from sweep.workloads.sessions.recorded import Call, Place, Session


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
