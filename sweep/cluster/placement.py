"""Decides which GPUs and CPUs each job gets. These functions only compute, and start nothing."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from sweep.model.packing import aligned_groups
from sweep.node.facts import NodeFacts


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
    gpus: int  # on each of its nodes, or on the fullest if `uneven` is set
    seconds: float
    nodes: int = 1
    exclusive: bool = False
    avoid: frozenset[str] = field(default_factory=frozenset)  # the ids of nodes that it must not use
    uneven: tuple[int, ...] = ()  # the GPUs on each of its nodes, where those differ

    def can_use(self, node: Node) -> bool:
        return self.gpu_type in node.gpu_types and self.gpus <= node.gpus and node.id not in self.avoid

    def fits(self, nodes: Iterable[Node]) -> bool:
        return sum(map(self.can_use, nodes)) >= self.nodes

    def pools(self, nodes: Iterable[Node]) -> list[list[Node]]:
        """The sets of nodes that it may lie within: each NVLink domain that could hold it, or else all."""
        usable, domains = list(filter(self.can_use, nodes)), defaultdict(list)
        for node in usable if self.nodes > 1 else ():
            domains[node.facts.nvlink_domain].append(node)
        return [domain for domain in domains.values() if len(domain) >= self.nodes] or [usable]


@dataclass(frozen=True)
class Placement:
    job: Job
    taken: dict[str, range]  # the positions of its GPUs, by node id, in the order of the job's nodes


def longest_first(jobs: Iterable[Job]) -> list[Job]:
    """Orders the queue: the jobs that need the most GPUs first, and among those the longest.

    Small jobs come last because they can fill the gaps that are left. A job that has to avoid some nodes
    has fewer to choose from, so it goes before all others.
    """
    return sorted(jobs, key=lambda job: (not job.avoid, -job.gpus * job.nodes, -job.seconds))


def place(queue: Iterable[Job], nodes: Collection[Node], busy: Mapping[str, Set[int]]) -> list[Placement]:
    """Places as many jobs as fit now, in the queue's order. `busy` holds each node's GPUs in use."""
    free = {node: room for node in nodes if (room := set(range(node.units)) - busy.get(node.id, set()))}
    placements: list[Placement] = []
    no_room: set[object] = set()
    for job in queue:
        if not free:
            break
        if (shape := (job.gpu_type, job.gpus, job.nodes, job.uneven, job.exclusive, job.avoid)) in no_room:
            continue
        # Prefer the fullest domain and nodes that have room, so that empty ones stay free for large jobs.
        domains = job.pools(nodes if job.nodes > 1 else free)
        pools = sorted(([node for node in domain if node in free] for domain in domains), key=len)
        if not (chosen := next(filter(None, (_choose(job, pool, free) for pool in pools)), None)):
            no_room.add(shape)
            continue
        for node, group in chosen.items():
            free[node].difference_update(group)
            if not free[node]:
                del free[node]
        placements.append(Placement(job, {node.id: group for node, group in chosen.items()}))
    return placements


def _choose(job: Job, pool: list[Node], free: Mapping[Node, Set[int]]) -> dict[Node, range] | None:
    """Free GPUs on as many nodes as the job needs, or None if any part of it has no room."""
    fullest_first, sizes = (
        sorted(pool, key=lambda node: len(free[node])),
        job.uneven or (job.gpus,) * job.nodes,
    )
    chosen: dict[int, tuple[Node, range]] = {}
    for index in sorted(range(job.nodes), key=lambda index: -sizes[index]):
        options = ((node, group) for node in fullest_first for group in _groups(job, sizes[index], node))
        if not (found := next(((n, group) for n, group in options if free[n] >= set(group)), None)):
            return None
        chosen[index] = found
        fullest_first.remove(found[0])
    return dict(chosen[index] for index in range(job.nodes))


def _groups(job: Job, size: int, node: Node) -> list[range]:
    is_whole = job.exclusive or not size or (job.nodes > 1 and size == job.gpus)
    return aligned_groups(node.units if is_whole else size, node.units)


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
