"""Chooses the CPUs that a server is pinned to."""

from sweep.engines import get_engine
from sweep.gpus import count_numa_nodes
from sweep.plan.values import Server
from sweep.serve.node import Slot


def server_cpus(server: Server, slot: Slot) -> tuple[int, ...]:
    """The slot's CPUs, or none if pinning would get in the way of the engine's own NUMA binding."""
    engine = get_engine(str(server.engine))
    numa_nodes = 0 if slot.virtual else count_numa_nodes(slot.gpu_ids)
    return () if engine.binds_cpus_itself(server.flags, server.env, numa_nodes) else slot.server_cpus
