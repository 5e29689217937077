"""Decides which GPUs and CPUs each job gets. These functions only compute, and start nothing."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import islice

from sweep.serve.node import NodeFacts


@dataclass(frozen=True)
class Node:
    id: str
    gpu_types: frozenset[str]  # the `hardware` names that match its GPUs
    gpus: int
    name: str = field(default="", compare=False)
    facts: NodeFacts = field(default=NodeFacts("", ""), compare=False)  # of the real node behind it
    virtual: bool = field(default=False, compare=False)  # it exists only in a rehearsal

    @property
    def units(self) -> int:
        """How many parts it can be divided into: one for each GPU, or just one if it has no GPUs."""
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
    avoid: frozenset[str] = field(default_factory=frozenset)  # the ids of nodes that it must not use

    def can_use(self, node: Node) -> bool:
        return self.gpu_type in node.gpu_types and self.gpus <= node.gpus and node.id not in self.avoid

    def fits(self, nodes: Iterable[Node]) -> bool:
        return sum(map(self.can_use, nodes)) >= self.nodes


@dataclass(frozen=True)
class Placement:
    job: Job
    taken: dict[str, range]  # the positions of its GPUs, by node id; rank 0 runs on the first node


def longest_first(jobs: Iterable[Job]) -> list[Job]:
    """Orders the queue: the jobs that need the most GPUs first, and among those the longest.

    Small jobs come last because they can fill the gaps that are left. A job that has to avoid some nodes
    has fewer to choose from, so it goes before all others.
    """
    return sorted(jobs, key=lambda job: (not job.avoid, -job.gpus * job.nodes, -job.seconds))


def place(queue: Iterable[Job], nodes: Iterable[Node], busy: Mapping[str, Set[int]]) -> list[Placement]:
    """Places as many jobs as fit now, in the queue's order. `busy` holds each node's GPUs in use."""
    free = {node: room for node in nodes if (room := set(range(node.units)) - busy.get(node.id, set()))}
    placements: list[Placement] = []
    no_room: set[object] = set()
    for job in queue:
        if not free:
            break
        if (shape := (job.gpu_type, job.gpus, job.nodes, job.exclusive, job.avoid)) in no_room:
            continue
        # Prefer the fullest node that has room, so that empty nodes stay free for large jobs.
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
    """Finds free GPUs for the job. Four GPUs are 0-3 or 4-7 but never 2-5, which follows their links."""
    size = node.units if job.exclusive or job.nodes > 1 or not job.gpus else job.gpus
    step = 1 << (size - 1).bit_length()
    groups = (range(first, first + size) for first in range(0, node.units - size + 1, step))
    return next((group for group in groups if all(unit in free for unit in group)), None)


def share_cpus(
    cpus: Sequence[int], near: Sequence[Set[int]], group: range
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the CPUs for the server on a group of GPUs, and the CPUs for its load generator.

    `near` holds, for each of the node's GPUs, the CPUs that are close to it. GPUs that are close to the
    same CPUs get equal shares of them. Two empty results mean that nothing is to be pinned.
    """
    pools = [tuple(cpu for cpu in cpus if cpu in own) for own in near]
    distinct = set(pools)
    if not all(pools) or sum(map(len, distinct)) > len({cpu for pool in distinct for cpu in pool}):
        pools = [tuple(cpus)] * max(len(near), 1)  # the topology is unknown, or its sets overlap
    own: list[int] = []
    for position in group:
        pool = pools[position]
        each, rank = len(pool) // pools.count(pool), pools[:position].count(pool)
        own += pool[rank * each : (rank + 1) * each]
    if len(own) < 4:  # with so few, the kernel's scheduler does better than pinning
        return (), ()
    for_load = min(max(len(own) // 16, 1) * 2, 8) if len(own) >= 8 else 1
    return tuple(own[:-for_load]), tuple(own[-for_load:])
