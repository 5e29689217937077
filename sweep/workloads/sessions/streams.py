"""Reads one session in the format of InferenceX's agentic data sets, and turns it into streams.

A recording may list the calls of several agents as if they were one agent's. Played as one stream, they would
run one after another, where in truth they ran side by side. The prefixes that they share tell them apart.
"""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import pairwise, takewhile
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from sweep.core.json_records import T, convert
from sweep.model.load import MAX_TOKENS
from sweep.workloads.sessions.recorded import Call, Place, Role, Session, Stream

MAX_CALLS = 100_000  # this and the next two are for one session
MAX_CALLS_AT_ONCE = 1000
MAX_DISTINCT_BLOCKS = 5_000_000
MAX_BLOCK_TOKENS = 4096

_Seconds = Annotated[float, Meta(ge=0, le=1e12)]
_Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]

_LONG_GAP_S = 3600
_ROUNDING_S = 1e-6
_OPEN_CHAINS = 512  # only the latest are looked at, so that the work stays in proportion to the calls


class _Call(Struct, rename={"input": "in", "output": "out"}):
    t: _Seconds
    input: _Tokens
    output: _Tokens
    hash_ids: list[Annotated[int, Meta(ge=0, le=2**63 - 1)]]
    type: Literal["n", "s"] = "n"
    model: str | None = None
    api_time: _Seconds | None = None


class _Agent(Struct, kw_only=True):
    requests: list[dict[str, Any]]
    tool_tokens: _Tokens | None = None
    system_tokens: _Tokens | None = None


class _Subagent(_Agent):
    t: _Seconds
    agent_id: str | None = None
    duration_ms: _Seconds | None = None


class _Trace(_Agent):
    block_size: Annotated[int, Meta(ge=4, le=MAX_BLOCK_TOKENS)] = 64
    hash_id_scope: str = "local"


@dataclass(eq=False)
class RecordedCall:
    position: int  # in the file
    start_s: float
    end_s: float
    model: str | None
    input_tokens: int
    output_tokens: int
    ids: NDArray[np.int64]  # one for each full block

    @property
    def order(self) -> tuple[float, int]:
        return self.start_s, self.position


@dataclass
class RecordedAgent:
    """The main agent, or a sub-agent that the trace names."""

    name: str | None
    system_blocks: int
    calls: list[RecordedCall]
    end_s: float | None = None


class Trace:
    """Raises ValueError, which names the call, if the record is not a valid session."""

    def __init__(self, record: Any) -> None:
        trace = convert(record, _Trace)
        if trace.hash_id_scope != "local":
            raise ValueError("hash_id_scope should be 'local', because sessions cannot share blocks")
        self.block_tokens, self._calls = trace.block_size, 0
        self.main = self._agent(None, trace)
        self.subagents: list[RecordedAgent] = []
        for index, entry in enumerate(trace.requests):
            if entry.get("type") == "subagent":
                self._add_subagent(entry, f"requests[{index}]")
            else:
                self.main.calls.append(self._call(entry, f"requests[{index}]"))
        if not self.main.calls:
            raise ValueError("its main agent makes no call")
        _check_size([call for agent in (self.main, *self.subagents) for call in agent.calls])

    def _agent(self, name: str | None, agent: _Agent) -> RecordedAgent:
        tokens = (agent.tool_tokens or 0) + (agent.system_tokens or 0)
        return RecordedAgent(name, -(-tokens // self.block_tokens), [])

    def _add_subagent(self, entry: dict[str, Any], place: str) -> None:
        subagent = _checked(entry, _Subagent, place)
        agent = self._agent(subagent.agent_id or place, subagent)
        for index, inner in enumerate(subagent.requests):
            if inner.get("type") == "subagent":
                raise ValueError(f"{place}.requests[{index}]: a sub-agent cannot have sub-agents of its own")
            agent.calls.append(self._call(inner, f"{place}.requests[{index}]"))
        if any(call.start_s < subagent.t - 1e-6 for call in agent.calls):  # older traces count from the entry
            for call in agent.calls:
                call.start_s, call.end_s = call.start_s + subagent.t, call.end_s + subagent.t
        if subagent.duration_ms is not None:
            agent.end_s = subagent.t + subagent.duration_ms / 1000
        if agent.calls:
            self.subagents.append(agent)

    def _call(self, entry: dict[str, Any], place: str) -> RecordedCall:
        call, size = _checked(entry, _Call, place), self.block_tokens
        if (len(call.hash_ids) - 1) * size >= call.input:
            raise ValueError(
                f"{place}: {len(call.hash_ids)} hash_ids of {size} tokens each are too many for "
                f"{call.input} input tokens"
            )
        self._calls += 1
        if self._calls > MAX_CALLS:
            raise ValueError(f"{place}: a session may have at most {MAX_CALLS:,} calls")
        ids, end_s = np.array(call.hash_ids, np.int64)[: call.input // size], call.t + (call.api_time or 0)
        return RecordedCall(self._calls, call.t, end_s, call.model, max(call.input, 1), call.output, ids)


def _check_size(calls: list[RecordedCall]) -> None:
    """Planning keeps each distinct block, and each pair of calls of which one awaits the other."""
    if len(calls) > MAX_CALLS_AT_ONCE:
        starts, ends = np.sort([call.start_s for call in calls]), np.sort([call.end_s for call in calls])
        if (starts[MAX_CALLS_AT_ONCE:] < ends[:-MAX_CALLS_AT_ONCE]).any():
            raise ValueError(f"a session may have at most {MAX_CALLS_AT_ONCE:,} calls in flight at once")
    if sum(len(call.ids) for call in calls) > MAX_DISTINCT_BLOCKS:
        ids = np.concatenate([call.ids for call in calls])
        ids.sort()
        if np.count_nonzero(ids[1:] != ids[:-1]) >= MAX_DISTINCT_BLOCKS:
            raise ValueError(f"a session may have at most {MAX_DISTINCT_BLOCKS:,} different hash_ids")


def _checked(entry: dict[str, Any], kind: type[T], place: str) -> T:
    try:
        return convert(entry, kind)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def shared_blocks(first: RecordedCall, second: RecordedCall) -> int:
    """How many leading blocks two prompts have in common."""
    length = min(len(first.ids), len(second.ids))
    differ = first.ids[:length] != second.ids[:length]
    return int(differ.argmax()) if differ.any() else length


Chain = list[RecordedCall]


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
