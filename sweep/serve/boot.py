"""One boot of a deployment, on one node or several, as the driver follows it."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from sweep.columns.server import ProcessColumns
from sweep.core.errors import Failure, OutOfMemory, Status
from sweep.core.redact import hide_argv
from sweep.model import Server, Timeouts
from sweep.model.parts import Part, Wiring, wire
from sweep.node.actors import Actor
from sweep.node.facts import Slot
from sweep.node.gpus import describe_gpus
from sweep.node.process import CpuReading
from sweep.runtimes.staging import Staged, build_of
from sweep.serve.deployment import Deployment, Front, Observer, T, WorkerApi
from sweep.serve.running_part import RunningPart

POLL_S = 0.5
_ACTOR_START_S = 60
_EXIT_WAIT_S = 2  # the time that a failing process gets to log the cause and exit
_IsUp = Callable[["PlacedPart"], Awaitable[bool]]


@dataclass(eq=False)
class PlacedPart:
    """The parts on one node share an actor."""

    part: Part
    actor: Actor
    slot: Slot
    staged: Staged
    released: Callable[[], Awaitable[None]]  # returns once none of its processes is left
    exit: asyncio.Task[int | None] | None = None  # from its start on; it ends with the exit status
    _stopping: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def title(self) -> str:
        part, node = self.part, self.slot.node
        if not part.name:
            return f"Its rank on {node}" if part.rank else "The server"
        if not part.server.is_worker:
            return f"The {part.name}{' service' * (part.name == 'discovery')} on {node}"
        return f"Rank {part.rank} of {part.name} on {node}" if part.rank else f"Worker {part.name} on {node}"

    async def claim(self, nodes: int, timeouts: Timeouts) -> None:
        where = (self.slot, self.staged, timeouts, self.actor.environ)
        self.remote = await self.actor.create(RunningPart, self.part, nodes, *where)
        self.site, self.target = await self.remote.call(RunningPart.whereabouts)

    @property
    def set_up_requests(self) -> list[tuple[str, dict[str, Any]]]:
        """The paths and bodies that it must be sent once it is healthy."""
        server, key = self.part.server, self.part.key
        router = server.routed_by
        return router.discovery_lock(key) if router and key and server.role == "discovery" else []

    @property
    def columns(self) -> ProcessColumns:
        set_up = [
            ["curl", "-fsS", "--noproxy", "*", "--data", json.dumps(body), self.site.url + path]
            for path, body in self.set_up_requests
        ]
        return {
            "name": self.part.log_name or "server",
            "role": self.part.server.role,
            "node": self.slot.node,
            "url": self.site.url if self.part.takes_requests else None,
            "set_up": list(map(hide_argv, set_up)),
        }

    async def prepare(self, wiring: Wiring) -> None:
        self.launch, self.command = await self.remote.call(RunningPart.prepare, wiring)

    async def start(self, observer: Observer) -> None:
        self._observer = observer
        await self.remote.call(RunningPart.start)
        self.exit = asyncio.create_task(self._follow())

    async def is_healthy(self) -> bool:
        return await self.remote.call(RunningPart.is_healthy)

    async def poll(self) -> int | None:
        """Passes its new log on. Returns its exit status if it has exited."""
        new_log, exit_status = await self.remote.call(RunningPart.poll)
        self._observer.log(new_log, self.part.log_name)
        return exit_status

    async def stop(self) -> None:
        self._stopping.set()
        if self.exit:
            with suppress(Failure):  # its actor is lost
                await self.exit
                self._observer.log(await self.remote.call(RunningPart.stop), self.part.log_name)

    async def _follow(self) -> int | None:
        while not self._stopping.is_set():
            if (status := await self.poll()) is not None:
                return status
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), POLL_S)
        return None


class Boot(Deployment):
    """All parts start or none does, and the loss of one stops all.

    They start in order: any discovery service, then the workers, and the router once those are healthy.
    Requests go to the router, or else to the one worker's first rank.

    `rule_out_a_shutdown` raises Failure if a node has gone down. When a job or a node is ended, its server
    may be the first to go, and the recipe is not to blame for that.
    """

    can_restart = True

    def __init__(
        self,
        server: Server,
        parts: Sequence[PlacedPart],
        timeouts: Timeouts,
        rule_out_a_shutdown: Callable[[], Awaitable[None]],
    ) -> None:
        self._server, self._timeouts, self._rule_out_a_shutdown = server, timeouts, rule_out_a_shutdown
        # Where several have exited, the first in this order is the likeliest cause.
        self._parts = sorted(parts, key=lambda each: (not each.part.server.is_worker, each.part.rank))
        self._ranks = [each for each in self._parts if each.part.server.is_worker]
        self._workers = [each for each in self._ranks if each.part.takes_requests]
        self._routers, self._discovery = self._with_role("router"), self._with_role("discovery")
        self._front = (self._routers or self._workers)[0]
        self._local = [each for each in self._ranks if each.part.spot.node == 0]
        self._is_claimed = self._is_ready = False
        self.actor = self._front.actor
        by_node = sorted(parts, key=lambda each: each.part.spot.node)
        self.columns = {
            "node": ",".join(dict.fromkeys(each.slot.node for each in by_node)),
            "nodes": server.nodes,
            "gpu_ids": [gpu_id for each in self._local for gpu_id in each.slot.gpu_ids],
            "engine_build": build_of(server, {each.part.server.role: each.staged for each in by_node[::-1]}),
            **self._workers[-1].staged.columns(),
        }

    async def start(self, observer: Observer) -> Front:
        self._observer, local = observer, self._local[0]
        await self._claim()
        self._began = time.monotonic()
        if len(in_order := [*self._discovery, *self._ranks, *self._routers]) > 1:
            commands, processes = [each.command for each in in_order], [each.columns for each in in_order]
            observer.describe({"deployment_commands": commands, "deployment_processes": processes})
        await self._start(self._discovery)
        await self._wait_for_services(self._discovery, PlacedPart.is_healthy, "was not ready")
        for each in () if self._server.simulated else self._discovery:
            await each.remote.call(RunningPart.set_up, each.set_up_requests)
        await self._start(self._ranks)
        gpu_ids = tuple(gpu_id for each in self._local for gpu_id in each.slot.real_gpu_ids)
        origin = {
            "runtime": local.staged.installed.kind,
            "revisions": dict(local.staged.revisions),
            "server_command": next(each.command for each in self._workers[::-1] if not each.part.rank),
        }
        if checked_at := local.staged.installed.checked_at:
            observer.describe({"image_checked_at": datetime.fromtimestamp(checked_at, UTC)})
        observer.describe(origin | await self.actor.run(describe_gpus, gpu_ids))
        cpus = sorted({cpu for each in self._local for cpu in each.slot.load_cpus})
        client_launch = replace(local.launch, cpus=cpus)
        at_hand = {each: each.slot.real_gpu_ids for each in self._local if each.part.server.nodes == 1}
        workers = tuple(
            WorkerApi(each.part.name, each.part.server, each.target, at_hand.get(each, ()), each.part.rank)
            for each in self._workers
        )
        return Front(self._front.target, self._server.engine, local.staged, client_launch, gpu_ids, workers)

    async def ready(self) -> int | None:
        await self._wait_for_workers()
        answers = await asyncio.gather(*(each.remote.call(RunningPart.verify) for each in self._workers))
        await asyncio.gather(*(each.remote.call(RunningPart.verify_source) for each in self._ranks))
        roles = [each.part.server.role for each in self._workers]
        await self._start(self._routers)
        await self._wait_for_services(
            self._routers,
            lambda each: each.remote.call(RunningPart.has_registered, roles),
            "did not list all of its healthy workers",
        )
        for each in (*self._routers, *self._discovery):
            await each.remote.call(RunningPart.verify)
        decoding = [
            each for each in self._workers if each.part.server.role != "prefill" and not each.part.rank
        ]
        capacities = await asyncio.gather(*(each.remote.call(RunningPart.kv_capacity) for each in decoding))
        self._observer.describe({"kv_capacity_tokens": min(filter(None, capacities), default=None)})
        self._is_ready = True
        self._observer.describe({"ready_at": datetime.now(UTC), "engine_version": answers[-1][1]})
        return min((context for context, _ in answers if context), default=None)

    async def while_up(self, step: Coroutine[Any, Any, T]) -> T:
        """The death of a server without a router does not cut a step short, as its requests then fail."""
        task, started = asyncio.create_task(step), [each for each in self._parts if each.exit]
        watched = [each for each in started if self._routers or each is not self._front]
        task.add_done_callback(lambda task: task.cancelled() or task.exception())  # we may raise our own
        try:
            await asyncio.wait([task, *_exits(watched)], return_when=asyncio.FIRST_COMPLETED)
            # Also after the step, which may have outlasted a part.
            if watched and (lost := await self._first_exited(started)) and lost in watched:
                raise await self._failure_of(lost)
            return await task
        finally:
            task.cancel()

    async def diagnose(self) -> Failure | None:
        answering = [*self._workers, *self._routers]
        health = await asyncio.gather(*map(PlacedPart.is_healthy, answering))
        if not (ill := [each for each, is_healthy in zip(answering, health, strict=True) if not is_healthy]):
            return None
        await asyncio.wait(_exits(ill), timeout=_EXIT_WAIT_S)
        return await self._failure_of(await self._first_exited(ill) or ill[0])

    async def read_cpus(self) -> list[CpuReading]:
        serving = [] if self._server.simulated else [*self._ranks, *self._routers]
        return await asyncio.gather(*(each.remote.call(RunningPart.read_cpus) for each in serving))

    async def traces(self) -> dict[str, bytes]:
        found = await asyncio.gather(*(each.remote.call(RunningPart.traces) for each in self._ranks))
        return {
            ".".join(filter(None, [each.part.log_name, name])): content
            for each, files in zip(self._ranks, found, strict=True)
            for name, content in files.items()
        }

    async def exited(self) -> None:
        """Waits until the part that takes the requests has exited."""
        await asyncio.wait(_exits([self._front]))

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Stops all parts. It waits for the end of their logs, unless the run itself is being stopped."""
        try:
            if error is None or isinstance(error, Failure):
                for group in (self._routers, self._ranks, self._discovery):
                    await asyncio.gather(*map(PlacedPart.stop, group))
        finally:
            for task in _exits(self._parts):
                task.cancel()
            for actor in dict.fromkeys(each.actor for each in self._parts):
                actor.kill()
            released = (each.released() for each in self._parts if self._is_claimed)
            await asyncio.gather(*_exits(self._parts), *released, return_exceptions=True)

    def _with_role(self, role: str) -> list[PlacedPart]:
        return [each for each in self._parts if each.part.server.role == role]

    async def _claim(self) -> None:
        wait_s, actors = self._timeouts.drain_s + _ACTOR_START_S, {each.actor for each in self._parts}
        try:  # an actor answers once it has been given its GPUs
            await asyncio.wait_for(asyncio.gather(*(actor.answer() for actor in actors)), wait_s)
        except TimeoutError:
            message = f"Ray had no free GPUs on {self._front.slot.node} for {wait_s:g} s."
            raise Failure(Status.GPU_BUSY, message) from None
        await asyncio.gather(*(each.claim(self._server.nodes, self._timeouts) for each in self._parts))
        self._is_claimed = True
        wirings = wire([each.part for each in self._parts], [each.site for each in self._parts])
        await asyncio.gather(*map(PlacedPart.prepare, self._parts, wirings))

    async def _start(self, parts: Sequence[PlacedPart]) -> None:
        await asyncio.gather(*(each.start(self._observer) for each in parts))

    async def _wait_for_workers(self) -> None:
        limit_s = self._timeouts.boot_s
        if late := await self._first_late(self._workers, PlacedPart.is_healthy, self._began + limit_s):
            raise await self._timeout(late, f"was not ready after {limit_s:g} s (timeouts.boot_s)")

    async def _wait_for_services(self, parts: Sequence[PlacedPart], is_up: _IsUp, fault: str) -> None:
        """A router or a discovery service loads no weights, and the GPUs are idle while it starts."""
        limit_s = self._timeouts.router_s
        if late := await self._first_late(parts, is_up, time.monotonic() + limit_s):
            raise await self._timeout(late, f"{fault} after {limit_s:g} s (timeouts.router_s)")

    async def _timeout(self, late: PlacedPart, fault: str) -> Failure:
        cause = await self._cause(late)
        return _boot_failure(Status.BOOT_TIMEOUT, f"{late.title} {fault}. Its log says: {cause}", cause)

    async def _first_late(
        self, parts: Sequence[PlacedPart], is_up: _IsUp, deadline: float
    ) -> PlacedPart | None:
        """Waits until all are up or the deadline has passed. Raises Failure if one exits."""
        began = time.monotonic()
        while parts := [each for each in parts if not await is_up(each)]:
            pause = min(0.02 + (time.monotonic() - began) / 20, POLL_S)
            exited, _ = await asyncio.wait(_exits(parts), timeout=pause, return_when=asyncio.FIRST_COMPLETED)
            if exited:
                raise await self._failure_of(next(each for each in parts if each.exit in exited))
            if time.monotonic() > deadline:
                return parts[0]
        return None

    async def _first_exited(self, parts: Sequence[PlacedPart]) -> PlacedPart | None:
        statuses = await asyncio.gather(*map(PlacedPart.poll, parts))
        return next((each for each, status in zip(parts, statuses, strict=True) if status is not None), None)

    async def _failure_of(self, lost: PlacedPart) -> Failure:
        """For a part that has exited, or that no longer answers."""
        exit_status, cause = await lost.poll(), await self._cause(lost)
        if not lost.part.takes_requests:
            return Failure(Status.RANK_DIED, f"{lost.title} exited with status {exit_status}: {cause}")
        if not self._is_ready:
            status = Status.PORT_TAKEN if "address already in use" in cause.lower() else Status.BOOT_FAILED
            message = f"{lost.title} exited with status {exit_status} while booting: {cause}"
            return _boot_failure(status, message, cause)
        if not self._routers:
            return Failure(Status.SERVER_DIED, f"The server died: {cause}")
        how = "stopped answering" if exit_status is None else f"exited with status {exit_status}"
        status = Status.WORKER_DIED if lost.part.server.is_worker else Status.ROUTER_DIED
        return Failure(status, f"{lost.title} {how}. Its log says: {cause}")

    async def _cause(self, part: PlacedPart) -> str:
        cause = await part.remote.call(RunningPart.cause)
        await self._rule_out_a_shutdown()
        if self._routers:
            self._observer.blame(part.part.log_name)
        return cause


def _boot_failure(status: Status, message: str, log_line: str) -> Failure:
    return OutOfMemory(status, message) if "memory" in log_line.lower() else Failure(status, message)


def _exits(parts: Iterable[PlacedPart]) -> list[asyncio.Task[int | None]]:
    return [each.exit for each in parts if each.exit]
