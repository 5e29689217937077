"""Turns a trace into streams, and works out what each call waits for."""

from bisect import bisect_left
from collections import defaultdict
from itertools import pairwise

from sweep.model.sessions import Call, Place, Session, Stream
from sweep.plan.sessions.blocks import Blocks
from sweep.plan.sessions.chains import Chain, chains_of, predecessors
from sweep.plan.sessions.trace_format import RecordedAgent, RecordedCall, Trace


def session_of(trace: Trace, name: str) -> tuple[Session, int]:
    """Also returns how many sub-agents are left out, because no call of the main agent comes before them."""
    agents = [(agent, chains_of(agent.calls)) for agent in (trace.main, *trace.subagents)]
    streams, main = _Streams(agents, trace.block_tokens), agents[0][1][0]
    streams.add(*agents[0])
    listed = sorted(main, key=lambda call: call.position)
    left_out = 0
    for agent, chains in agents[1:]:
        if before := bisect_left(listed, agent.calls[0].position, key=lambda call: call.position):
            streams.add(agent, chains)
            end_s = agent.end_s if agent.end_s is not None else max(call.end_s for call in agent.calls)
            streams.spawn(chains, main, listed[before - 1], end_s)
        else:
            left_out += 1
    return Session(name, streams.staggered(), trace.block_tokens), left_out


class _Streams:
    def __init__(self, agents: list[tuple[RecordedAgent, list[Chain]]], block_tokens: int) -> None:
        self._streams: list[Stream] = []
        self._places: dict[RecordedCall, Place] = {}
        self._spawned_together: dict[object, list[Call]] = defaultdict(list)  # each one's first call
        blocks = Blocks(block_tokens)
        steps = [
            (call, previous, agent.system_blocks if chain is chains[0] else 0)
            for agent, chains in agents
            for chain in chains
            for previous, call in zip([None, *chain], chain, strict=False)
        ]
        self._calls = {step[0]: blocks.call(*step) for step in sorted(steps, key=lambda step: step[0].order)}

    def add(self, agent: RecordedAgent, chains: list[Chain]) -> None:
        """Adds a stream for the agent, and one for each of its forks."""
        for number, chain in enumerate(chains):
            self._places |= {call: (len(self._streams), turn) for turn, call in enumerate(chain)}
            name = f"{agent.name or 'main'}/fork_{number}" if number else agent.name
            self._streams.append(Stream([self._calls[call] for call in chain], name))
            for previous, call in pairwise(chain):
                self._calls[call].pause_s = max(call.start_s - previous.end_s, 0)
        for call, earlier in predecessors(chains).items():
            places = map(self._places.__getitem__, earlier)
            self._calls[call].awaits = tuple(place for place in places if place[0] != self._places[call][0])
        own = chains[0]
        for fork in chains[1:]:
            spawner = own[bisect_left(own, fork[0].order, key=lambda call: call.order) - 1]
            self.spawn([fork], own, spawner, fork[-1].end_s)

    def spawn(self, chains: list[Chain], parent: Chain, spawner: RecordedCall, end_s: float) -> None:
        """The first chain starts from `spawner`. The parent's first call after `end_s` awaits them all."""
        first, place = chains[0][0], self._places[spawner]
        stream = self._streams[self._places[first][0]]
        stream.spawned_by, stream.overlaps = place, first.start_s < spawner.end_s
        joining = bisect_left(parent, end_s, lo=place[1] + 1, key=lambda call: call.start_s)
        if joining < len(parent):
            self._calls[parent[joining]].awaits += tuple(self._places[chain[-1]] for chain in chains)
        if stream.overlaps:
            stream.calls[0].pause_s = max(first.start_s - spawner.start_s, 0)
        else:
            self._spawned_together[place, joining].append(stream.calls[0])

    def staggered(self) -> list[Stream]:
        for calls in self._spawned_together.values():
            earliest_s = min(call.at_s for call in calls)
            for call in calls:
                call.pause_s = call.at_s - earliest_s
        return self._streams
