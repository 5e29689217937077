"""Tells a GPU that another program is using from one that only the system holds."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sweep.node.gpus import ask, handle_of

NUMA_NODES = Path("/sys/devices/system/node")
# These run on an idle GPU: the MPS server, the persistence daemon, Fabric Manager, IMEX and DCGM.
_DAEMONS = frozenset(
    {
        "nvidia-cuda-mps-server",
        "nvidia-persistenced",
        "nv-fabricmanager",
        "nvidia-imex",
        "nv-hostengine",
        "dcgm-exporter",
    }
)
# The driver reserves some memory, and a desktop holds some. More than both of these limits is taken
# to be a program's, because NVML does not list the processes of other containers.
_MAX_IDLE_FRACTION = 0.15
_MAX_IDLE_BYTES = 2e9


def find_occupant(gpu_ids: Sequence[str]) -> str | None:
    """Says what is using one of these GPUs, or returns None if all of them are free."""
    for gpu_id in gpu_ids:
        if (handle := handle_of(gpu_id)) is None:
            continue
        processes = ask("nvmlDeviceGetComputeRunningProcesses", handle) or []
        mps_clients = ask("nvmlDeviceGetMPSComputeRunningProcesses", handle) or []
        for process in (*processes, *mps_clients):
            if (name := _program_name(process.pid)) not in _DAEMONS:
                return f"GPU {gpu_id} is still used by process {process.pid}" + (f" ({name})" if name else "")
        if memory := ask("nvmlDeviceGetMemoryInfo", handle):
            used = memory.used - sum(daemon.usedGpuMemory or 0 for daemon in processes) - _page_cache(handle)
            if used > max(_MAX_IDLE_FRACTION * memory.total, _MAX_IDLE_BYTES):
                return f"GPU {gpu_id} still has {used / 1e9:.0f} GB in use"
    return None


def _program_name(pid: int) -> str:
    """The name is empty for a process that we cannot see."""
    return Path(ask("nvmlSystemGetProcessName", pid) or "").name


def _page_cache(handle: Any) -> int:
    """The bytes of the GPU's memory in which Linux caches files, such as the last server's weights.

    On GH200, GB200 and GB300, each GPU's memory is a NUMA node, and NVML counts this cache as used.
    """
    node = ask("nvmlDeviceGetNumaNodeId", handle)
    meminfo = NUMA_NODES / f"node{node}/meminfo"
    if node is None or not meminfo.exists():
        return 0
    # FilePages is not used, because it includes shared memory, which Linux cannot drop.
    sizes_kb = re.findall(r" (?:Active\(file\)|Inactive\(file\)|SReclaimable): +(\d+)", meminfo.read_text())
    return 1024 * sum(map(int, sizes_kb))
