"""Finds the agents that a trace does not name, from the prefixes that their calls share.

A recording may list the calls of several agents as if they were one agent's. Played as one stream, they would
run one after another, where in truth they ran side by side.
"""

from collections import defaultdict
from heapq import heappop, heappush

from sweep.plan.sessions.trace_format import RecordedCall, shared_blocks

Chain = list[RecordedCall]

_LONG_GAP_S = 3600
_ROUNDING_S = 1e-6
_OPEN_CHAINS = 512  # only the latest are looked at, so that the work stays in proportion to the calls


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
