"""Turns one part of a deployment into a launch: the planned command, and what the node decides."""

import uuid
from collections.abc import Mapping
from dataclasses import replace

import psutil

from sweep.engines import get_engine
from sweep.model import Server
from sweep.model.parts import LOOPBACK, Wiring
from sweep.node.facts import Slot
from sweep.node.gpus import count_numa_nodes
from sweep.node.process import Command
from sweep.runtimes.base import Installed, Launch, Overlay
from sweep.runtimes.source import IMPORT_MARK
from sweep.runtimes.staging import Staged
from sweep.serve.profiles import nsys_command


def launch_for(wiring: Wiring, slot: Slot, staged: Staged) -> Launch:
    server, site = wiring.part.server, wiring.site
    weights = {"HF_HUB_OFFLINE": "1", **staged.env}
    private = {"DO_NOT_TRACK": "1", "PYTHONUNBUFFERED": "1", **weights, **_engine_env(wiring, site.scratch)}
    if staged.compile_cache:
        private |= get_engine(str(server.engine)).compile_cache_env(staged.compile_cache)
    if staged.installed.snapshot:
        private[IMPORT_MARK] = site.import_mark
    wiring_env = {}
    if server.router or server.nodes > 1:
        wiring_env = weights | _engine_env(wiring, scratch=None) if server.is_worker else weights
    return Launch(
        name=f"sweep-{server.id[:8]}-{uuid.uuid4().hex[:8]}",
        runtime=replace(server.runtime, mounts=(*staged.mounts, *server.runtime.mounts)),
        argv=(
            *(nsys_command(site) if server.profiler == "nsys" else ()),
            *wiring.command(staged.dialect),
        ),
        env=server.env | wiring.additions.env,
        private_env=private,
        gpu_ids=slot.gpu_ids,
        cpus=server_cpus(server, slot) if server.is_worker else slot.server_cpus,
        folders=staged.folders,
        scratch=site.scratch,
        listens_at=(site.host, site.port),
        wiring_env=wiring_env,
    )


def guarded(launch: Launch, installed: Installed, wiring: Wiring, environ: Mapping[str, str]) -> Command:
    """The launch's command. A worker that listens on the network keeps its control routes to its own node."""
    server = wiring.part.server
    if not server.is_worker or wiring.site.host == LOOPBACK:
        return installed.command(launch, environ)
    engine = get_engine(str(server.engine))
    flags, env = engine.guard_settings({**environ, **launch.env})
    if engine.guard_folder:
        installed = Overlay.on(installed, engine.guard_folder, "guard")
    argv = (*launch.argv, *engine.flag_words(flags))
    return installed.command(replace(launch, argv=argv, env={**launch.env, **env}), environ)


def _engine_env(wiring: Wiring, scratch: str | None) -> dict[str, str]:
    """Keeps the engine's own sockets on loopback, unless its ranks or its KV must reach another node."""
    server, site = wiring.part.server, wiring.site
    engine, is_wide = get_engine(str(server.engine)), server.nodes > 1
    address = site.address if is_wide or server.role in ("prefill", "decode") else LOOPBACK
    # Each dp rank makes a process group of its own, so they cannot all meet in one scratch file.
    if is_wide or (server.layout and server.layout.dp > 1):
        scratch = None
    return engine.private_env(address, scratch) | _interface_env(site.address if is_wide else LOOPBACK)


def server_cpus(server: Server, slot: Slot) -> tuple[int, ...]:
    """The slot's CPUs, or none if pinning would get in the way of the engine's own NUMA binding."""
    engine, numa_nodes = get_engine(str(server.engine)), count_numa_nodes(slot.real_gpu_ids)
    return () if engine.binds_cpus_itself(server.flags, server.env, numa_nodes) else slot.server_cpus


def _interface_env(address: str) -> dict[str, str]:
    """Gloo and NCCL would otherwise pick a network interface by the node's name."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(candidate.address == address for candidate in addresses):
            return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
    return {}
