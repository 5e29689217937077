"""Carries a commit from the driver to a node, which then needs no git, no network and no shared disk."""

import asyncio
import uuid
from collections.abc import Callable, Generator

from sweep.cluster.kernels import SAME_KERNELS, Kernels
from sweep.core.files import cache_dir
from sweep.model import Server
from sweep.node.actors import Actor
from sweep.plan.plan import Plan
from sweep.runtimes.source import InstalledEngine, Parcel, find_engine, lacks, receive
from sweep.runtimes.staging import Staged, stage_commit

_PIECE_BYTES = 16 * 2**20  # a wheel would not fit in Ray's object store


def kernels_for(plan: Plan) -> Kernels:
    servers = (work.server for work in plan.works)
    return Kernels(plan.refs, servers, is_strict=SAME_KERNELS not in plan.config.rules)


class Courier:
    def __init__(self, plan: Plan, say: Callable[[str], None]) -> None:
        self._kernels, self._say = kernels_for(plan), say
        self._engines: dict[tuple[Actor, str, str | None], InstalledEngine] = {}
        self._parcels: dict[tuple[str, ...], Parcel] = {}
        self._packing = asyncio.Lock()

    async def stage(self, actor: Actor, server: Server, base: Staged) -> Staged:
        """`base` is what the node has staged for the same server without its commit. Raises Failure."""
        key = (actor, base.installed.build, server.engine)
        if key not in self._engines:
            self._engines[key] = await actor.run(find_engine, server, base.installed, actor.environ)
        parcel = await self._parcel(server, base.installed.build, self._engines[key])
        for name in filter(None, (parcel.archive, parcel.wheel)):
            if await actor.run(lacks, name, actor.environ):
                await _send(actor, name)
        return await actor.run(stage_commit, server, base, self._engines[key], parcel, actor.environ)

    async def _parcel(self, server: Server, build: str, engine: InstalledEngine) -> Parcel:
        """All the nodes that have one build get the same parcel."""
        assert server.runtime.commit
        key = (str(server.engine), server.runtime.commit.hash, build, engine.architecture)
        async with self._packing:
            if key not in self._parcels:
                steps = self._kernels.parcel(server, engine)
                while isinstance(news := await asyncio.to_thread(_next_or_result, steps), str):
                    self._say(news)
                self._parcels[key] = news
                self._say(f"{server.runtime.commit} runs on the compiled files of {news.kernels}.")
        return self._parcels[key]


def _next_or_result(steps: Generator[str, None, Parcel]) -> str | Parcel:
    try:
        return next(steps)
    except StopIteration as end:
        parcel: Parcel = end.value
        return parcel


async def _send(actor: Actor, name: str) -> None:
    """Copies a file from the driver's cache to the node's."""
    source, transfer = cache_dir() / name, uuid.uuid4().hex
    size = source.stat().st_size
    with source.open("rb") as file:
        for offset in range(0, size, _PIECE_BYTES):
            await actor.run(receive, name, transfer, offset, file.read(_PIECE_BYTES), size, actor.environ)
