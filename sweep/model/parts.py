"""The processes of a deployment: which share a node, and what each must be told about the others.

This depends on the plan alone, not on the cluster.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sweep.engines import get_engine
from sweep.engines.base import Dialect, Rendezvous, Site
from sweep.engines.routers.base import Additions
from sweep.model.server import Server, Spread

LOOPBACK = "127.0.0.1"
PORTS_EACH = 256  # SGLang uses ports up to 247 above the one that it is given


@dataclass(frozen=True)
class Spot:
    """Some GPUs on one of a deployment's nodes. Both are counted from 0 within the deployment."""

    node: int
    gpus: range


def aligned_groups(size: int, gpus: int) -> list[range]:
    """Where `size` of a node's GPUs may lie. Four are 0-3 or 4-7 but never 2-5, which follows their links."""
    step = 1 << (size - 1).bit_length()
    return [range(first, first + size) for first in range(0, gpus - size + 1, step)]


def pack(sizes: Sequence[int], gpus_per_node: int, groups: Sequence[object]) -> list[list[Spot]]:
    """For each worker's number of GPUs, the spot of each of its ranks. The widest are placed first.

    `groups` has an entry for each worker too, and only workers whose entries are equal share a node.
    """
    spots: list[list[Spot]] = [[] for _ in sizes]
    used: list[set[int]] = []  # on each node
    nodes_of = defaultdict[object, list[int]](list)
    for worker in sorted(range(len(sizes)), key=lambda worker: -sizes[worker]):
        size = min(sizes[worker], gpus_per_node)
        if not size:  # workers on CPUs share one node
            spots[worker].append(Spot(0, range(0)))
            continue
        places, nodes = aligned_groups(size, gpus_per_node), nodes_of[groups[worker]]
        for _ in range(-(-sizes[worker] // size)):
            free = (Spot(node, gpus) for node in nodes for gpus in places if used[node].isdisjoint(gpus))
            if (spot := next(free, None)) is None:
                spot = Spot(len(used), places[0])
                nodes.append(spot.node)
                used.append(set())
            used[spot.node].update(spot.gpus)
            spots[worker].append(spot)
    return spots


def spots_of(server: Server) -> list[list[Spot]]:
    """For each of its workers, where each of that worker's ranks runs."""
    workers = server.workers
    groups: dict[Spread | None, Sequence[object]] = {
        None: [None] * len(workers),
        "by_role": [worker.role for worker in workers],
        "by_worker": range(len(workers)),
    }
    return pack([worker.gpus or 0 for worker in workers], server.gpus_per_node, groups[server.spread])


def spread_out(server: Server, spread: Spread | None) -> Server:
    """The same deployment, on the nodes that it then needs. None packs its workers."""
    server = replace(server, spread=spread)
    return replace(server, nodes=len({spot.node for ranks in spots_of(server) for spot in ranks}))


@dataclass(frozen=True)
class Part:
    """One process of a deployment: one rank of a worker, the router, or its discovery service."""

    server: Server
    name: str  # such as `prefill2` or `router`; it is empty for a server that has no router
    spot: Spot
    rank: int = 0  # a worker that spans nodes has one rank on each
    key: str | None = field(default=None, repr=False)  # its boot's secret, if the deployment spans nodes

    @property
    def takes_requests(self) -> bool:
        """A worker's first rank does. So do its others, if the router balances the load among them."""
        worker, router = self.server, self.server.routed_by
        if not self.rank:
            return True
        assert worker.layout
        engine = get_engine(str(worker.engine))
        return router is not None and router.reaches_every_node(engine, worker.layout, worker.nodes)

    @property
    def log_name(self) -> str:
        return ".".join(filter(None, [self.name, f"rank{self.rank}" * bool(self.rank)]))


@dataclass(frozen=True)
class Wiring:
    """A part, with all that is decided at launch."""

    part: Part
    site: Site
    additions: Additions

    def command(self, dialect: Dialect) -> tuple[str, ...]:
        server = self.part.server
        if server.is_worker:
            server = replace(server, flags=get_engine(str(server.engine)).translate(server.flags, dialect))
        return *server.command(self.additions.flags), *self.additions.words


def parts_of(server: Server) -> list[Part]:
    """The workers' ranks come first. The router and its discovery service run on node 0."""
    parts, numbers = [], Counter[str]()
    for worker, spots in zip(server.workers, spots_of(server), strict=True):
        numbers[kind := "worker" if worker.role == "aggregated" else worker.role] += 1
        name = f"{kind}{numbers[kind]}" if server.router else ""
        parts += [Part(worker, name, spot, rank) for rank, spot in enumerate(spots)]
    return parts + [Part(each, each.role, Spot(0, range(0))) for each in server.members if not each.is_worker]


def with_key(parts: Sequence[Part], key: str) -> list[Part]:
    """Gives one secret to the parts of a deployment that spans nodes, as they listen on the network."""
    router, keyed = parts[0].server.routed_by, []
    if not (router and any(part.spot.node for part in parts)):
        return list(parts)
    for part in parts:
        server = part.server
        added = router.key_settings(server.role, [each.server.flags for each in parts], key)
        server = replace(
            server,
            flags={**server.flags, **added.flags},
            env=server.env | added.env,
            api_key=added.flags.get("api-key", server.api_key),
        )
        keyed.append(replace(part, server=server, key=key))
    return keyed


def site_of(part: Part, nodes: int, node_address: str, port: int, scratch: str) -> Site:
    """A part of a deployment on `nodes` nodes listens on loopback, unless another node has to reach it."""
    server, address = part.server, node_address if nodes > 1 else LOOPBACK
    # SGLang's decode workers call a prefill worker's bootstrap server, which listens where its API does.
    is_called = part.spot.node > 0 or server.role in ("prefill", "discovery")
    if server.is_worker and (router := server.routed_by):
        is_called = is_called and router.calls_workers_by_http
    return Site(address if is_called and part.takes_requests else LOOPBACK, address, port, scratch)


def wire(parts: Sequence[Part], sites: Sequence[Site]) -> list[Wiring]:
    placed = list(zip(parts, sites, strict=True))
    heads = {part.name: site for part, site in placed if not part.rank}
    workers = [
        (part.server.role, site) for part, site in placed if part.server.is_worker and part.takes_requests
    ]

    def additions(part: Part, site: Site) -> Additions:
        if part.server.is_worker:
            return _worker_additions(part, site, heads[part.name], heads.get("discovery"))
        router = part.server.routed_by
        assert router
        if part.server.role == "router":
            own = router.launch(site, workers, heads.get("discovery"))
            return replace(own, env=own.env | _release_env(part.server, site))
        return router.launch_discovery(site)

    return [Wiring(part, site, additions(part, site)) for part, site in placed]


def example_wiring(server: Server, address: str = "NODE{}") -> list[Wiring]:
    """The wiring with made-up ports and addresses. `address` is formatted with each node's number."""
    parts = parts_of(server)
    sites = [
        site_of(part, server.nodes, address.format(part.spot.node), 20_000 + number * PORTS_EACH, "/tmp")
        for number, part in enumerate(parts)
    ]
    return wire(parts, sites)


def _worker_additions(part: Part, site: Site, head: Site, discovery: Site | None) -> Additions:
    worker = part.server
    engine, router = get_engine(str(worker.engine)), worker.routed_by
    own = Additions({"host": site.host, "port": site.port})
    if router:
        own = router.launch_worker(engine, site, discovery)
    flags, env = engine.transfer_settings(worker.role, site, head)
    if worker.nodes > 1 and worker.layout:
        meeting = Rendezvous(part.rank, worker.nodes, head.address, head.port + 1)
        if router:
            flags = {**flags, **router.rank_flags(engine, worker.layout, meeting)}
        else:
            flags = {**flags, **engine.rank_flags(worker.layout, meeting)}
    if worker.profiler:
        profiler_flags, profiler_env = engine.profiler_settings(
            worker.profiler, site.profile_folder, worker.flags, worker.env
        )
        flags, env = {**flags, **profiler_flags}, env | profiler_env
    return Additions({**own.flags, **flags}, own.env | _release_env(worker, site) | env)


def _release_env(member: Server, site: Site) -> dict[str, str]:
    """A recipe may set these variables itself, since some releases are not given them."""
    router = member.routed_by
    env = router.release_env(member.runtime.pins, site) if router else {}
    return {name: value for name, value in env.items() if name not in member.env}
