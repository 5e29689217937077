"""Packs jobs onto nodes. Pure: values in, values out."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import islice

from sweep.serve.node import NodeFacts


@dataclass(frozen=True)
class Node:
    id: str
    gpu_types: frozenset[str]  # the `hardware` names that it answers to
    gpus: int
    name: str = field(default="", compare=False)
    facts: NodeFacts = field(default=NodeFacts("", ""), compare=False)  # of the real node behind it
    virtual: bool = field(default=False, compare=False)  # it exists only in a rehearsal

    @property
    def units(self) -> int:
        """What is shared out: its GPUs or, without any, the machine as one."""
        return max(self.gpus, 1)


@dataclass(frozen=True)
class Job:
    """Servers that take turns on the same GPUs."""

    id: str
    gpu_type: str
    gpus: int  # on each of its nodes
    seconds: float
    nodes: int = 1
    exclusive: bool = False
    avoid: frozenset[str] = field(default_factory=frozenset)

    def can_use(self, node: Node) -> bool:
        return self.gpu_type in node.gpu_types and self.gpus <= node.gpus and node.id not in self.avoid

    def fits(self, nodes: Iterable[Node]) -> bool:
        return sum(map(self.can_use, nodes)) >= self.nodes


@dataclass(frozen=True)
class Placement:
    job: Job
    taken: dict[str, range]  # node id -> positions among its GPUs; the first node leads


def longest_first(jobs: Iterable[Job]) -> list[Job]:
    """Wide jobs go before narrow ones, which can fill whatever gaps are left at the end.

    Jobs with fewer nodes to choose from go before all others.
    """
    return sorted(jobs, key=lambda job: (not job.avoid, -job.gpus * job.nodes, -job.seconds))


def place(queue: Iterable[Job], nodes: Iterable[Node], busy: Mapping[str, Set[int]]) -> list[Placement]:
    """Starts as many jobs as fit now, in the queue's order."""
    free = {node: room for node in nodes if (room := set(range(node.units)) - busy.get(node.id, set()))}
    placements: list[Placement] = []
    no_room: set[object] = set()
    for job in queue:
        if not free:
            break
        if (shape := (job.gpu_type, job.gpus, job.nodes, job.exclusive, job.avoid)) in no_room:
            continue
        # The fullest node that has room, which keeps empty ones whole.
        fullest_first = sorted(filter(job.can_use, free), key=lambda node: len(free[node]))
        groups = ((node, _free_group(job, node, free[node])) for node in fullest_first)
        chosen = list(islice(((node, group) for node, group in groups if group), job.nodes))
        if len(chosen) < job.nodes:
            no_room.add(shape)
            continue
        for node, group in chosen:
            free[node].difference_update(group)
            if not free[node]:
                del free[node]
        placements.append(Placement(job, {node.id: group for node, group in chosen}))
    return placements


def _free_group(job: Job, node: Node, free: Set[int]) -> range | None:
    """Groups are aligned as the links between GPUs are: 0-3 or 4-7, never 2-5."""
    size = node.units if job.exclusive or job.nodes > 1 or not job.gpus else job.gpus
    step = 1 << (size - 1).bit_length()
    groups = (range(first, first + size) for first in range(0, node.units - size + 1, step))
    return next((group for group in groups if all(unit in free for unit in group)), None)


def share_cpus(
    cpus: Sequence[int], near: Sequence[Set[int]], group: range
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The CPUs of a group of GPUs: its server's and its load generator's. `near` has a set for each GPU."""
    pools = [tuple(cpu for cpu in cpus if cpu in own) for own in near]
    distinct = set(pools)
    if not all(pools) or sum(map(len, distinct)) > len({cpu for pool in distinct for cpu in pool}):
        pools = [tuple(cpus)] * max(len(near), 1)  # no topology, or one that cannot be divided
    own: list[int] = []
    for position in group:
        pool = pools[position]
        each, rank = len(pool) // pools.count(pool), pools[:position].count(pool)
        own += pool[rank * each : (rank + 1) * each]
    if len(own) < 4:  # too few to divide; the kernel does better
        return (), ()
    for_load = min(max(len(own) // 16, 1) * 2, 8) if len(own) >= 8 else 1
    return tuple(own[:-for_load]), tuple(own[-for_load:])
