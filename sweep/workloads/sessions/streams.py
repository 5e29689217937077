"""Turns a trace into streams, and works out what each call waits for and which blocks it has.

A recording may list the calls of several agents as if they were one agent's. Played as one stream, they would
run one after another, where in truth they ran side by side. The prefixes that they share tell them apart.
"""

from bisect import bisect_left
from collections import defaultdict
from heapq import heappop, heappush
from itertools import pairwise, takewhile

from sweep.workloads.sessions.recorded import Call, Place, Role, Session, Stream
from sweep.workloads.sessions.trace_format import RecordedAgent, RecordedCall, Trace, shared_blocks

Chain = list[RecordedCall]

_LONG_GAP_S = 3600
_ROUNDING_S = 1e-6
_OPEN_CHAINS = 512  # only the latest are looked at, so that the work stays in proportion to the calls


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


def chains_of(calls: list[RecordedCall]) -> list[Chain]:
    """Splits one agent's calls into chains, each of which is one context. The first is the agent's own."""
    chains: list[Chain] = []
    latest: list[Chain] = []
    forks: dict[RecordedCall, list[tuple[int, Chain]]] = defaultdict(list)  # by the call that they fork from
    for call in sorted(calls, key=lambda call: call.order):
        if extended := [chain for chain in latest if _extends(call, chain[-1])]:
            chain = max(extended, key=lambda chain: len(chain[-1].ids))
            latest.remove(chain)
        else:
            chains.append(chain := [])
            depths = [(shared_blocks(call, other[-1]), other[-1]) for other in reversed(latest)]
            depth, parent = max(depths, key=lambda pair: pair[0], default=(0, call))
            if depth and _continues(call, parent, depth):
                forks[parent].append((depth, chain))
        chain.append(call)
        latest = [*latest[1 - _OPEN_CHAINS :], chain]
    for chain in chains:  # an agent that rewrites the end of its history is still the same agent
        while chain and forks[chain[-1]]:
            _, fork = max(forks[chain[-1]], key=lambda pair: pair[0])
            chain += fork
            fork.clear()
    return [chain for chain in chains if chain]


def predecessors(chains: list[Chain]) -> dict[RecordedCall, list[RecordedCall]]:
    """For each call, those that had ended before it began, leaving out any that another of them implies."""
    running: list[tuple[float, tuple[float, int], RecordedCall]] = []
    ended: list[RecordedCall] = []
    before: dict[RecordedCall, list[RecordedCall]] = {}
    for call in sorted((call for chain in chains for call in chain), key=lambda call: call.order):
        while running and running[0][0] <= call.start_s + _ROUNDING_S:
            last = heappop(running)[2]
            implied = set(before[last])
            ended = [*(each for each in ended if each not in implied), last]
        before[call] = ended
        heappush(running, (call.end_s, call.order, call))
    return before


def _follows(call: RecordedCall, earlier: RecordedCall) -> bool:
    return call.model == earlier.model and earlier.end_s <= call.start_s + _ROUNDING_S


def _extends(call: RecordedCall, earlier: RecordedCall) -> bool:
    length = len(earlier.ids)
    if length > len(call.ids) or not _follows(call, earlier):
        return False
    return not length or (call.ids[length - 1] == earlier.ids[-1] and shared_blocks(call, earlier) == length)


def _continues(call: RecordedCall, parent: RecordedCall, depth: int) -> bool:
    is_new_work = call.start_s - parent.end_s > _LONG_GAP_S and 2 * depth < len(parent.ids)
    return _follows(call, parent) and not is_new_work


class Blocks:
    """Give it a session's calls in the order of their times.

    A block keeps the role that it first had, in every stream. Otherwise the chat template would put its
    tokens in different places, and two prompts would share less than was recorded.
    """

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._known: dict[int, tuple[int, Role]] = {}  # by hash id
        self._roles: dict[RecordedCall, bytearray] = {}  # of each stream's last call

    def call(self, recorded: RecordedCall, previous: RecordedCall | None, system_blocks: int) -> Call:
        """`previous` is the call before it in its stream."""
        kept = shared_blocks(recorded, previous) if previous else 0
        roles = self._roles.pop(previous)[:kept] if previous else bytearray()
        seen = list(takewhile(self._known.__contains__, recorded.ids[kept:].tolist()))
        hits, total = kept + len(seen), len(recorded.ids)
        for hash_id in seen:
            roles.append(_allowed(self._known[hash_id][1], roles))
        opening = (Role.ASSISTANT, kept + self._blocks_for(previous.output_tokens)) if previous else None
        role, until = opening or (Role.SYSTEM, system_blocks)
        roles += bytes([_allowed(role, roles)]) * (min(until, total) - hits)
        roles += bytes([Role.USER]) * (total - len(roles))
        if recorded.input_tokens == total * self._block_tokens and roles[-1] != Role.USER:
            roles[-1], kept = Role.USER, min(kept, total - 1)  # a prompt ends with the user
        self._roles[recorded] = roles
        return Call(
            recorded.start_s,
            input_tokens=recorded.input_tokens,
            output_tokens=max(recorded.output_tokens, 1),
            kept_blocks=kept,
            new_blocks=self._ranges(recorded.ids[kept:].tolist(), roles[kept:]),
            ideal_hit_blocks=hits,
        )

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_tokens)

    def _ranges(self, hash_ids: list[int], roles: bytearray) -> tuple[tuple[Role, int, int], ...]:
        """Blocks are numbered as they first appear, so those of a message are mostly one range."""
        ranges: list[tuple[Role, int, int]] = []
        for hash_id, role in zip(hash_ids, map(tuple(Role).__getitem__, roles), strict=True):
            number, _ = self._known.setdefault(hash_id, (len(self._known), role))
            joins = ranges and ranges[-1][0] is role and ranges[-1][2] == number
            ranges.append((role, ranges.pop()[1] if joins else number, number + 1))
        return tuple(ranges)


def _allowed(role: Role, before: bytearray) -> Role:
    """Chat templates want the system message first, and a user's message before the assistant's."""
    has_user = bool(before) and before[-1] != Role.SYSTEM
    return Role.USER if role == (Role.SYSTEM if has_user else Role.ASSISTANT) else role
