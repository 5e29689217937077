"""The cluster's nodes: finds them, stages them, and notices when they come and go."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from itertools import chain
from threading import Thread
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sweep.cluster.hosts import Host, Member, hosts_of
from sweep.cluster.jobs import job_for
from sweep.cluster.pins import describe_kept, stored_pins
from sweep.cluster.ray_errors import as_failure
from sweep.cluster.remote import Steward
from sweep.errors import Failure
from sweep.paths import absolute
from sweep.plan.plan import Plan
from sweep.plan.values import Server, Work
from sweep.serve import readiness
from sweep.serve.findings import Finding, Problem
from sweep.serve.needs import Pins, staging_key
from sweep.serve.node import Slot
from sweep.serve.staging import Staged

_STEWARD_THREADS = 32  # it waits for each of its node's slots at once
_ANSWER_S = 5  # giving up early is safe: the next boot waits for the slot's lock


def on_node(ray_id: str) -> NodeAffinitySchedulingStrategy:
    """Ray does not pack, so the runner names the node. If that is dead, this fails rather than waits."""
    return NodeAffinitySchedulingStrategy(ray_id, soft=False)


async def _alive() -> dict[str, dict[str, Any]]:
    """Ray never answers once its head is gone. A stop must not wait for that, as it would for a pool."""
    answer: Future[list[dict[str, Any]]] = Future()
    answer.set_running_or_notify_cancel()

    def ask() -> None:
        try:
            answer.set_result(ray.nodes())  # type: ignore[no-untyped-call]
        except Exception as error:
            answer.set_exception(error)

    Thread(target=ask, daemon=True).start()
    return {node["NodeID"]: node for node in await asyncio.wrap_future(answer) if node["Alive"]}


class Fleet:
    def __init__(self, plan: Plan, say: Callable[[str], None]) -> None:
        self._plan, self._say = plan, say
        self._needs = {
            (staging_key(work.server), work.server.hardware, work.server.gpus): work for work in plan.works
        }
        self.cache = plan.config.cache_dir and str(absolute(plan.config.cache_dir))
        self.pins = self._stored_pins = stored_pins(plan)
        self._pinning, self._pinned = asyncio.Lock(), set[str]()
        self._names: Counter[str] = Counter()
        self._stewards: dict[str, Any] = {}
        self._joining: dict[str, asyncio.Task[None]] = {}
        self.hosts: dict[str, Host] = {}  # those that are alive and staged, by node id

    async def discover(self) -> list[Host]:
        cluster = self._plan.config.cluster
        deadline = time.monotonic() + cluster.wait_s
        while len(alive := await _alive()) < cluster.nodes:
            if time.monotonic() > deadline:
                self._say(f"Going on with {len(alive)} of {cluster.nodes} nodes. The others may still join.")
                break
            await asyncio.sleep(0.2)
        found = await asyncio.gather(*map(self._inspect, alive.values()))
        return [host for hosts in found for host in hosts]

    async def stage(self, hosts: Sequence[Host]) -> None:
        members = {host.member.ray_id for host in hosts}
        await asyncio.gather(*(self._stage([h for h in hosts if h.member.ray_id == m]) for m in members))

    async def check(self, hosts: Sequence[Host]) -> list[tuple[str, Finding]]:
        """What each node lacks for the servers that it could run, with the node's name."""

        async def ask(member: Member) -> list[tuple[str, Finding]]:
            keys = self.servers_for([host for host in hosts if host.member is member])
            servers = [work.server for work in self._plan.works if staging_key(work.server) in keys]
            steward = self._stewards[member.ray_id]
            try:
                found = chain(*(await steward.check.remote(servers, self.pins)).values())
                found = chain(found, await steward.check_commands.remote(servers, self.pins))
            except RayError as error:
                found = chain([Problem(as_failure(error, member.name, "checking the node").message, "")])
            return [(member.name, finding) for finding in found]

        members = {host.member.ray_id: host.member for host in hosts}.values()
        return list(chain(*await asyncio.gather(*map(ask, members))))

    async def refresh(self) -> None:
        alive = await _alive()
        for host in [host for host in self.hosts.values() if host.member.ray_id not in alive]:
            self._say(f"Node {host.name} is gone.")
            del self.hosts[host.node.id]
        self._joining = {ray_id: task for ray_id, task in self._joining.items() if not task.done()}
        for ray_id in alive.keys() - self._stewards.keys() - self._joining.keys():
            self._joining[ray_id] = asyncio.create_task(self._join(alive[ray_id]))

    @property
    def is_growing(self) -> bool:
        return bool(self._joining)

    def staged(self, host: Host, server: Server) -> Staged | Failure | None:
        return host.member.staged.get(staging_key(server))

    def outcomes(self, work: Work) -> list[Staged | Failure]:
        """How staging went on each node that could run this server."""
        key, job = staging_key(work.server), job_for([work], exclusive=False)
        return [host.member.staged[key] for host in self.hosts.values() if job.can_use(host.node)]

    def unprepared(self, works: Sequence[Work]) -> frozenset[str]:
        """The nodes on which one of these servers could not be staged."""
        keys = {staging_key(work.server) for work in works}
        return frozenset(
            node_id
            for node_id, host in self.hosts.items()
            if not all(isinstance(host.member.staged.get(key), Staged) for key in keys)
        )

    async def lost(self, hosts: Sequence[Host]) -> list[Host]:
        """Asks the nodes themselves, as Ray goes on listing a dead one for some seconds."""
        calls = (self._stewards[host.member.ray_id].answer.remote() for host in hosts)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        await self.refresh()
        return [host for host, error in zip(hosts, answers, strict=True) if error]

    async def wait_until_released(self, host: Host, slot: Slot, wait_s: float) -> None:
        """Asks a second at a time: with its head gone, Ray never reports that a node died."""
        steward, deadline = self._stewards[host.member.ray_id], time.monotonic() + wait_s
        with suppress(RayError, TimeoutError):
            while host.node.id in self.hosts and time.monotonic() < deadline:
                if await asyncio.wait_for(steward.wait_until_released.remote(slot, 1), _ANSWER_S):
                    return

    async def _join(self, node: dict[str, Any]) -> None:
        if hosts := await self._inspect(node):
            await self._stage(hosts)
            self._say(f"Node {hosts[0].member.name} has joined.")

    async def _inspect(self, node: dict[str, Any]) -> list[Host]:
        ray_id, address = node["NodeID"], node["NodeManagerAddress"]
        options = {"scheduling_strategy": on_node(ray_id), "max_concurrency": _STEWARD_THREADS}
        steward = self._stewards[ray_id] = Steward.options(**options).remote(self.cache)  # type: ignore[attr-defined]
        try:
            machine = await steward.inspect.remote()
        except RayError as error:
            self._say(f"Node {address} is left out. {as_failure(error, address, 'looking at the node')}")
            return []
        self._names[machine.hostname] += 1
        count = self._names[machine.hostname]
        name = machine.hostname if count == 1 else f"{machine.hostname}#{count}"
        card = node.get("Labels", {}).get("ray.io/accelerator-type", "")
        return hosts_of(
            Member(ray_id, name, address, machine, int(node["Resources"].get("GPU", 0)), card), self._plan
        )

    async def _stage(self, hosts: Sequence[Host]) -> None:
        """The cheap checks come first, so that nothing is downloaded for a server that cannot start."""
        member, servers = hosts[0].member, self.servers_for(hosts)
        try:
            findings = await self._stewards[member.ray_id].check.remote(list(servers.values()), self.pins)
            outcomes = {key: readiness.as_failure(found) for key, found in findings.items()}
        except RayError as error:
            outcomes = dict.fromkeys(servers, as_failure(error, member.name, "checking the node"))
        for key, server in servers.items():
            outcome = member.staged[key] = outcomes[key] or await self._stage_server(member, server)
            if isinstance(outcome, Failure) and self._plan.config.cluster.kind == "ray":
                self._say(f"{member.name}: {outcome.message}")
        self.hosts |= {host.node.id: host for host in hosts}

    async def _stage_server(self, member: Member, server: Server) -> Staged | Failure:
        """One node at a time looks tags and revisions up, until one has, so that all use the same."""
        key = staging_key(server)
        prefix = f"{member.name}: " if self._plan.config.cluster.kind == "ray" else ""
        async with AsyncExitStack() as turn:
            await turn.enter_async_context(self._pinning)
            if key in self._pinned:
                await turn.aclose()
            try:
                async for reference in self._stewards[member.ray_id].stage.remote(server, self.pins):
                    match await reference:
                        case str(line):
                            self._say(prefix + line)
                        case Pins() as pins if key not in self._pinned:
                            for line in describe_kept(self._stored_pins, pins):
                                self._say(line)
                            self.pins |= pins
                            self._pinned.add(key)
                            await turn.aclose()
                        case Staged() | Failure() as outcome:
                            return outcome
            except RayError as error:
                return as_failure(error, member.name, "staging")
        raise AssertionError("staging ends with an outcome")

    def servers_for(self, hosts: Sequence[Host]) -> dict[str, Server]:
        """One server for each staging key that these nodes could run."""
        return {
            key: work.server
            for (key, _, _), work in self._needs.items()
            if any(job_for([work], exclusive=False).can_use(host.node) for host in hosts)
        }
