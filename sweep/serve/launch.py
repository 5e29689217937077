"""Turns one part of a deployment into a launch: the planned command, and what the node decides."""

import uuid
from dataclasses import replace

import psutil

from sweep.engines import get_engine
from sweep.gpus import count_numa_nodes
from sweep.plan.parts import LOOPBACK, Wiring
from sweep.plan.values import Server
from sweep.serve.node import Slot
from sweep.serve.profiles import nsys_command
from sweep.serve.runtimes.base import Launch
from sweep.serve.staging import Staged


def launch_for(wiring: Wiring, slot: Slot, staged: Staged) -> Launch:
    server = wiring.part.server
    private = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", **staged.env}
    return Launch(
        name=f"sweep-{server.id[:8]}-{uuid.uuid4().hex[:8]}",
        runtime=replace(server.runtime, mounts=(*staged.mounts, *server.runtime.mounts)),
        argv=(
            *(nsys_command(wiring.site) if server.profiler == "nsys" else ()),
            *wiring.command(staged.dialect),
        ),
        env=server.env | wiring.additions.env,
        private_env=private | _engine_env(wiring, staged),
        gpu_ids=slot.gpu_ids,
        cpus=server_cpus(server, slot) if server.is_worker else slot.server_cpus,
        folders=staged.folders,
        scratch=wiring.site.scratch,
        listens_at=(wiring.site.host, wiring.site.port),
    )


def _engine_env(wiring: Wiring, staged: Staged) -> dict[str, str]:
    """Keeps the engine's own sockets on loopback, unless its ranks or its KV must reach another node."""
    server, site = wiring.part.server, wiring.site
    engine, is_wide = get_engine(str(server.engine)), server.nodes > 1
    address = site.address if is_wide or server.role in ("prefill", "decode") else LOOPBACK
    # Each dp rank makes a process group of its own, so they cannot all meet in one scratch file.
    scratch = None if is_wide or (server.layout and server.layout.dp > 1) else site.scratch
    env = engine.private_env(address, scratch) | _interface_env(site.address if is_wide else LOOPBACK)
    return env | (engine.compile_cache_env(staged.compile_cache) if staged.compile_cache else {})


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
