"""Turns a planned server into the launch of one worker: the planned command, and what the node decides."""

import uuid
from dataclasses import replace

import psutil

from sweep.engines import get_engine
from sweep.engines.base import Rendezvous
from sweep.gpus import count_numa_nodes
from sweep.plan.values import Server
from sweep.serve.node import Slot
from sweep.serve.runtimes.base import Launch
from sweep.serve.staging import Staged

LOOPBACK = "127.0.0.1"


def launch_for(
    server: Server, slot: Slot, staged: Staged, port: int, scratch: str, meeting: Rendezvous | None
) -> Launch:
    engine = get_engine(str(server.engine))
    flags = {"host": LOOPBACK, "port": port}
    private = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", **staged.env}
    if meeting and server.layout:
        flags |= engine.rank_flags(server.layout, meeting)
        private |= engine.private_env(slot.address, None) | _interface_env(slot.address)
    else:
        private |= engine.private_env(LOOPBACK, scratch) | _interface_env(LOOPBACK)
    if staged.compile_cache:
        private |= engine.compile_cache_env(staged.compile_cache)
    return Launch(
        name=f"sweep-{server.id[:8]}-{uuid.uuid4().hex[:8]}",
        runtime=replace(server.runtime, mounts=(*staged.mounts, *server.runtime.mounts)),
        argv=replace(server, flags=engine.translate(server.flags, staged.dialect)).command(flags),
        env=server.env,
        private_env=private,
        gpu_ids=slot.gpu_ids,
        cpus=server_cpus(server, slot),
        folders=staged.folders,
        scratch=scratch,
    )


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
