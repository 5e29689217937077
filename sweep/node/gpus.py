"""This node's NVIDIA GPUs, through NVML."""

import ctypes
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import pynvml


@dataclass(frozen=True)
class Gpu:
    id: str  # as CUDA_VISIBLE_DEVICES names it: an index or a UUID
    name: str
    memory_gb: float
    near_cpus: tuple[int, ...] = ()  # empty where the topology is unknown


@cache
def has_nvml() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def ask(function: str, *args: object) -> Any:
    """An NVML reading, or None where this GPU, driver or version of pynvml does not give it."""
    try:
        return getattr(pynvml, function)(*args) if has_nvml() and hasattr(pynvml, function) else None
    except pynvml.NVMLError:
        return None


def handle_of(gpu_id: str) -> Any:
    if gpu_id.isdigit():
        return ask("nvmlDeviceGetHandleByIndex", int(gpu_id))
    return ask("nvmlDeviceGetHandleByUUID", gpu_id)


def uuid_of(gpu_id: str) -> str:
    """An index holds only within one Slurm job's cgroup. Without NVML, the id is returned as it is."""
    handle = handle_of(gpu_id)
    return str((handle and ask("nvmlDeviceGetUUID", handle)) or gpu_id)


def visible_gpus(environ: Mapping[str, str] = os.environ) -> list[Gpu]:
    every = ",".join(map(str, range(ask("nvmlDeviceGetCount") or 0)))
    ids = [gpu_id.strip() for gpu_id in environ.get("CUDA_VISIBLE_DEVICES", every).split(",")]
    return [_describe(gpu_id, handle) for gpu_id in ids if gpu_id and (handle := handle_of(gpu_id))]


def count_numa_nodes(gpu_ids: Sequence[str]) -> int:
    """How many NUMA nodes these GPUs are attached to. It is 0 where NVML cannot say."""
    return len({_near_cpus(handle) for gpu_id in gpu_ids if (handle := handle_of(gpu_id))} - {()})


def nvlink_domain(gpu_id: str) -> str:
    """The NVLink fabric's cluster and clique. It is empty where NVLink does not reach beyond the node."""
    fabric = pynvml.c_nvmlGpuFabricInfo_t()
    ask("nvmlDeviceGetGpuFabricInfo", handle_of(gpu_id), ctypes.byref(fabric))
    cluster = bytes(fabric.clusterUuid)
    return f"{cluster.hex()}.{fabric.cliqueId}" if any(cluster) else ""


def _describe(gpu_id: str, handle: Any) -> Gpu:
    memory = ask("nvmlDeviceGetMemoryInfo", handle)
    memory_gb = memory.total / 1e9 if memory else 0
    return Gpu(gpu_id, ask("nvmlDeviceGetName", handle), memory_gb, _near_cpus(handle))


def _near_cpus(handle: Any) -> tuple[int, ...]:
    masks = ask("nvmlDeviceGetCpuAffinity", handle, (os.cpu_count() or 1) // 64 + 1) or ()
    return tuple(64 * word + bit for word, mask in enumerate(masks) for bit in range(64) if mask >> bit & 1)
