"""Groups servers into jobs, and decides which GPUs and CPUs each gets. Nothing here starts anything."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from sweep.cluster.durations import Durations
from sweep.model import Server, Work
from sweep.model.parts import aligned_groups, parts_of, spread_out
from sweep.node.facts import NodeFacts

_SHARED_MEMORY = 0.9  # of a node's, for the offloaded KV of several jobs; the rest is for their processes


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
    packed: bool = False  # its workers were to be spread over more nodes than the cluster has
    memory: int = 0  # the bytes of offloaded KV on its fullest node

    def can_use(self, node: Node) -> bool:
        has_room = self.gpus <= node.gpus and self.memory <= node.facts.memory
        return self.gpu_type in node.gpu_types and has_room and node.id not in self.avoid

    def can_share(self, node: Node, offloaded: int) -> bool:
        """Whether its offloaded KV fits beside the bytes that other jobs have on the node."""
        if not (self.memory and offloaded):
            return True
        return self.memory + offloaded <= _SHARED_MEMORY * node.facts.memory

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


def place(
    queue: Iterable[Job],
    nodes: Collection[Node],
    busy: Mapping[str, Set[int]],
    offloaded: Mapping[str, int] | None = None,
) -> list[Placement]:
    """Places as many jobs as fit now, in the queue's order.

    `busy` holds each node's GPUs in use, and `offloaded` the bytes of its memory that are kept for KV.
    """
    memory = Counter(offloaded)
    free = {node: room for node in nodes if (room := set(range(node.units)) - busy.get(node.id, set()))}
    placements: list[Placement] = []
    no_room: set[object] = set()
    for job in queue:
        if not free:
            break
        shape = (job.gpu_type, job.gpus, job.nodes, job.uneven, job.exclusive, job.avoid, job.memory)
        if shape in no_room:
            continue
        # Prefer the fullest domain and nodes that have room, so that empty ones stay free for large jobs.
        domains = job.pools(nodes if job.nodes > 1 else free)
        pools = sorted(
            ([n for n in domain if n in free and job.can_share(n, memory[n.id])] for domain in domains),
            key=len,
        )
        if not (chosen := next(filter(None, (_choose(job, pool, free) for pool in pools)), None)):
            no_room.add(shape)
            continue
        for node, group in chosen.items():
            memory[node.id] += job.memory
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


def place_in_turn(
    queue: Sequence[Job], nodes: Sequence[Node], running: Sequence[Placement]
) -> list[Placement]:
    """Like `place`, but a job may pass a waiting one only if that does not put the waiting one off for good.

    It may pass if the waiting job will still fit as soon as one running job ends. Otherwise the emptiest
    nodes are kept for the waiting job, and later jobs get only the others.
    """
    placements: list[Placement] = []
    for gpu_type in dict.fromkeys(job.gpu_type for job in queue):
        jobs = [job for job in queue if job.gpu_type == gpu_type]
        placements += _place_one_type(jobs, nodes, [*running, *placements])
    return placements


def _place_one_type(queue: list[Job], nodes: Sequence[Node], running: list[Placement]) -> list[Placement]:
    placements = place(queue, nodes, _busy(running), _offloaded(running))
    placed = {placement.job for placement in placements}
    waiting = next((job for job in queue if job not in placed and job.fits(nodes)), None)
    if waiting is None:
        return placements
    position = queue.index(waiting)
    ahead = placements[: len(placed.intersection(queue[:position]))]
    if ahead == placements:
        return placements
    everything = [*running, *placements]
    for ending in (*running, *ahead):
        others = [other for other in everything if other is not ending]
        if place([waiting], nodes, _busy(others), _offloaded(others)):
            return placements
    busy = _busy([*running, *ahead])
    choices = (
        sorted(pool, key=lambda node: len(busy[node.id]))[: waiting.nodes] for pool in waiting.pools(nodes)
    )
    for node in min(choices, key=lambda chosen: sum(len(busy[node.id]) for node in chosen)):
        busy[node.id] = set(range(node.units))
    return ahead + place(queue[position + 1 :], nodes, busy, _offloaded([*running, *ahead]))


def _busy(placements: Iterable[Placement]) -> dict[str, set[int]]:
    busy: dict[str, set[int]] = defaultdict(set)
    for placement in placements:
        for node_id, group in placement.taken.items():
            busy[node_id].update(group)
    return busy


def _offloaded(placements: Iterable[Placement]) -> Counter[str]:
    offloaded = Counter[str]()
    for placement in placements:
        offloaded.update(dict.fromkeys(placement.taken, placement.job.memory))
    return offloaded


def job_for(works: Sequence[Work], exclusive: bool) -> Job:
    """It has room for each of its servers. Those differ in size only if an arm adds context parallelism."""
    server, sizes = works[0].server, defaultdict[int, int](int)
    for part in (part for work in works for part in parts_of(work.server)):
        sizes[part.spot.node] = max(sizes[part.spot.node], part.spot.gpus.stop)
    return Job(
        id=server.id,
        gpu_type=str(server.hardware),
        gpus=max(sizes.values()),
        seconds=sum(map(Durations().work_seconds, works)),  # it only orders the queue, so a guess will do
        nodes=len(sizes),
        exclusive=exclusive,
        uneven=tuple(sizes[node] for node in sorted(sizes)) if len(set(sizes.values())) > 1 else (),
        memory=max(_offloaded_bytes(work.server) for work in works),
    )


def _offloaded_bytes(server: Server) -> int:
    """The memory that its workers take for KV on their fullest node. A rehearsal's stand-ins take none."""
    if server.simulated:
        return 0
    by_node = Counter[int]()
    for part in parts_of(server):
        if part.server.offload:
            by_node[part.spot.node] += part.server.offload.bytes_per_gpu * max(len(part.spot.gpus), 1)
    return max(by_node.values(), default=0)


def job_on(
    nodes: Collection[Node], works: Sequence[Work], exclusive: bool, avoid: frozenset[str] = frozenset()
) -> Job:
    """The job as these nodes can run it. If they are too few to spread its workers over, those are packed."""
    job = replace(job_for(works, exclusive), avoid=avoid)
    if job.fits(nodes) or not any(work.server.spread for work in works):
        return job
    packed = [replace(work, server=spread_out(work.server, None)) for work in works]
    return replace(job_for(packed, exclusive), id=job.id, avoid=avoid, packed=True)


def take_turns(works: Sequence[Work], arms: Sequence[str]) -> list[list[Work]]:
    """Groups servers into jobs. The servers of one job run one after another on the same GPUs.

    Servers whose arms are compared form one job, so that a difference between GPUs cannot look like one
    between arms. Their repeats alternate in the order ABBA, which cancels a slow drift. Every other server
    is a job of its own.
    """
    # For each recipe, the recipes that it is compared with, directly or by way of another.
    compared = {work.server.recipe_id: frozenset([work.server.recipe_id]) for work in works}
    first_in_cell: dict[str, Server] = {}
    for work in works:
        for point in work.points:
            other = first_in_cell.setdefault(point.cell_id, work.server)
            merged = compared[work.server.recipe_id] | compared[other.recipe_id]
            compared |= dict.fromkeys(merged, merged)
    groups = defaultdict(list)
    for work in works:
        groups[compared[work.server.recipe_id]].append(work)

    def turn(work: Work) -> tuple[int, int]:
        repeat, arm = work.server.repeat, arms.index(work.first.arms[0])
        return repeat, -arm if repeat % 2 else arm

    jobs = []
    for recipes, group in groups.items():
        jobs += [sorted(group, key=turn)] if len(recipes) > 1 else [[work] for work in group]
    return jobs
