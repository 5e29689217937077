"""One boot of a server, on one node or several, as the driver follows it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from sweep.actors import Actor, Remote
from sweep.engines.base import Rendezvous
from sweep.errors import Failure
from sweep.plan.values import Server, Timeouts
from sweep.serve.deployment import Deployment, Front, Observer, T
from sweep.serve.node import Slot
from sweep.serve.staging import Staged
from sweep.serve.worker import Worker
from sweep.status import Status

_ACTOR_START_S = 60
_POLL_S = 0.5
_EXIT_WAIT_S = 2  # the time that a failing server gets to log the cause and exit


@dataclass(frozen=True)
class Rank:
    """The part of a server that runs on one node."""

    actor: Actor
    slot: Slot
    staged: Staged
    released: Callable[[], Awaitable[None]]  # returns once no process of a stopped worker is left


class Boot(Deployment):
    """All ranks start or none does, and the loss of one stops all. The first rank takes the requests.

    `rule_out_a_shutdown` raises Failure if a node has gone down. When a job or a node is ended, its server
    may be the first to go, and the recipe is not to blame for that.
    """

    can_restart = True

    def __init__(
        self,
        server: Server,
        ranks: Sequence[Rank],
        timeouts: Timeouts,
        rule_out_a_shutdown: Callable[[], Awaitable[None]],
    ) -> None:
        self._server, self._ranks, self._timeouts = server, ranks, timeouts
        self._rule_out_a_shutdown = rule_out_a_shutdown
        self.actor = ranks[0].actor
        self.columns = {
            "node": ",".join(rank.slot.node for rank in ranks),
            "gpu_ids": list(ranks[0].slot.gpu_ids),
            "engine_build": ranks[0].staged.installed.build,
        }
        self._stopping = asyncio.Event()
        self._workers: list[Remote[Worker]] = []
        self._exits: list[asyncio.Task[int | None]] = []  # each ends with its worker's exit status

    async def start(self, observer: Observer) -> Front:
        server, first, self._observer = self._server, self._ranks[0], observer
        await self._claim()
        target, nodes = await self._workers[0].call(Worker.target), len(self._ranks)
        meeting = Rendezvous(0, nodes, first.slot.address, target.address[1] + 1)
        meetings = [replace(meeting, rank=rank) for rank in range(nodes)] if nodes > 1 else [None]
        starts = (each.call(Worker.start, at) for each, at in zip(self._workers, meetings, strict=True))
        (launch, columns), *_ = await asyncio.gather(*starts)
        self._observer.describe(columns)
        self._exits = [asyncio.create_task(self._follow(rank)) for rank in range(nodes)]
        client_launch = replace(launch, cpus=first.slot.load_cpus)
        return Front(target, server.engine, first.staged, client_launch, first.slot.real_gpu_ids)

    async def ready(self) -> int | None:
        first, began = self._workers[0], time.monotonic()
        while not await first.call(Worker.is_healthy):
            waited = time.monotonic() - began
            await asyncio.wait(self._exits[:1], timeout=min(0.02 + waited / 20, _POLL_S))
            if self._exits[0].done():
                status, cause = self._exits[0].result(), await self._cause(0)
                taken = "address already in use" in cause.lower()
                raise Failure(
                    Status.PORT_TAKEN if taken else Status.BOOT_FAILED,
                    f"The server exited with status {status} while booting: {cause}",
                )
            if waited > self._timeouts.boot_s:
                raise Failure(
                    Status.BOOT_TIMEOUT,
                    f"The server was not ready after {self._timeouts.boot_s:g} s (timeouts.boot_s). "
                    f"Its log says: {await self._cause(0)}",
                )
        context, version = await first.call(Worker.verify)
        self._observer.describe({"ready_at": datetime.now(UTC), "engine_version": version})
        return context

    async def while_up(self, step: Coroutine[Any, Any, T]) -> T:
        """The first rank's death does not cut a step short, as its requests then fail by themselves."""
        task = asyncio.create_task(step)
        try:
            await asyncio.wait([task, *self._exits[1:]], return_when=asyncio.FIRST_COMPLETED)
            for rank in range(1, len(self._workers)):
                status = await self._poll(rank)  # also after the step, which may have outlasted the rank
                if status is not None and await self._poll(0) is None:
                    node, cause = self._ranks[rank].slot.node, await self._cause(rank)
                    raise Failure(
                        Status.RANK_DIED, f"Its rank on {node} exited with status {status}: {cause}"
                    )
            return await task
        finally:
            task.cancel()

    async def diagnose(self) -> Failure | None:
        if not self._exits[0].done() and await self._workers[0].call(Worker.is_healthy):
            return None
        await asyncio.wait(self._exits[:1], timeout=_EXIT_WAIT_S)
        return Failure(Status.SERVER_DIED, f"The server died: {await self._cause(0)}")

    async def exited(self) -> None:
        """Waits until the first rank has exited."""
        await asyncio.wait(self._exits[:1])

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Stops all ranks. It waits for the end of their logs, unless the run itself is being stopped."""
        at_once = error is not None and not isinstance(error, Failure)
        self._stopping.set()
        try:
            await asyncio.gather(*map(self._stop, [] if at_once else range(len(self._exits))))
        finally:
            for task in self._exits:
                task.cancel()
            for rank in self._ranks:
                rank.actor.kill()
            released = (rank.released() for rank in self._ranks if self._workers)
            await asyncio.gather(*self._exits, *released, return_exceptions=True)

    async def _claim(self) -> None:
        wait_s = self._timeouts.drain_s + _ACTOR_START_S
        try:  # an actor answers once it has been given its GPUs
            await asyncio.wait_for(asyncio.gather(*(rank.actor.answer() for rank in self._ranks)), wait_s)
        except TimeoutError:
            message = f"Ray had no free GPUs on {self._ranks[0].slot.node} for {wait_s:g} s."
            raise Failure(Status.GPU_BUSY, message) from None
        self._workers = await asyncio.gather(*map(self._create_worker, self._ranks))

    async def _create_worker(self, rank: Rank) -> Remote[Worker]:
        actor = rank.actor
        return await actor.create(Worker, self._server, rank.slot, rank.staged, self._timeouts, actor.environ)

    async def _follow(self, rank: int) -> int | None:
        """Passes a worker's log on until it exits or is to stop. Returns its exit status."""
        while not self._stopping.is_set():
            if (status := await self._poll(rank)) is not None:
                return status
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), _POLL_S)
        return None

    async def _poll(self, rank: int) -> int | None:
        new_log, exit_status = await self._workers[rank].call(Worker.poll)
        self._observer.log(new_log, rank)
        return exit_status

    async def _cause(self, rank: int) -> str:
        cause = await self._workers[rank].call(Worker.cause)
        await self._rule_out_a_shutdown()
        return cause

    async def _stop(self, rank: int) -> None:
        with suppress(Failure):  # its actor is lost
            await self._exits[rank]
            self._observer.log(await self._workers[rank].call(Worker.stop), rank)
