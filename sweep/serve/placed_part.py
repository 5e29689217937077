"""One process of a deployment, as the driver follows it."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sweep.columns.server import ProcessColumns
from sweep.core.errors import Failure
from sweep.core.redact import hide_argv
from sweep.model import Timeouts
from sweep.model.parts import Part, Wiring
from sweep.node.actors import Actor
from sweep.node.facts import Slot
from sweep.runtimes.staging import Staged
from sweep.serve.deployment import Observer
from sweep.serve.running_part import RunningPart

POLL_S = 0.5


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
        """What a message calls it."""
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
            "url": None if self.part.rank else self.site.url,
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
