"""This node's NVIDIA GPUs, through NVML: what they are, whether they are free, their limits and errors."""

import ctypes
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import pynvml

from sweep.core.words import counted

_ECC_COLUMNS = {
    "ecc_corrected_errors": pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
    "ecc_uncorrected_errors": pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
}
_XID_EVENT = pynvml.nvmlEventTypeXidCriticalError
_MAX_XIDS = 100  # a failing GPU can report them without end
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


def index_of(gpu_id: str) -> int:
    """NVML counts GPUs by their place on the bus. It is 0 for a UUID that NVML does not know."""
    return int(gpu_id) if gpu_id.isdigit() else ask("nvmlDeviceGetIndex", handle_of(gpu_id)) or 0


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


def describe_gpus(gpu_ids: Sequence[str]) -> dict[str, Any]:
    gpu = next(map(handle_of, gpu_ids), None)
    return {
        "gpu_name": gpu and ask("nvmlDeviceGetName", gpu),
        "driver_version": gpu and ask("nvmlSystemGetDriverVersion"),
        **gpu_limits(gpu_ids),
    }


def gpu_limits(gpu_ids: Sequence[str]) -> dict[str, list[Any] | None]:
    """Each column lists one limit for each GPU. It is None where NVML knows that limit for none."""
    handles = [handle_of(gpu_id) for gpu_id in gpu_ids]
    readers: dict[str, Callable[[Any], float | None]] = {
        "gpu_power_limit_w": _power_limit_w,
        "gpu_sm_clock_limit_mhz": lambda handle: _clock_limit(handle, pynvml.NVML_CLOCK_SM),
        "gpu_memory_clock_limit_mhz": lambda handle: _clock_limit(handle, pynvml.NVML_CLOCK_MEM),
    }
    columns = {name: [handle and read(handle) for handle in handles] for name, read in readers.items()}
    return {name: limits if any(limits) else None for name, limits in columns.items()}


def _power_limit_w(handle: Any) -> float | None:
    milliwatts = ask("nvmlDeviceGetEnforcedPowerLimit", handle)
    return milliwatts / 1000 if milliwatts else None


def _clock_limit(handle: Any, clock: int) -> int | None:
    """The GPU's highest clock, or its application clock if an administrator has changed that."""
    chosen = ask("nvmlDeviceGetClock", handle, clock, pynvml.NVML_CLOCK_ID_APP_CLOCK_TARGET)
    default = ask("nvmlDeviceGetClock", handle, clock, pynvml.NVML_CLOCK_ID_APP_CLOCK_DEFAULT)
    limit: int | None = (
        chosen if chosen and chosen != default else ask("nvmlDeviceGetMaxClockInfo", handle, clock)
    )
    return limit


class GpuErrors:
    """Collects the GPUs' Xid and ECC errors for as long as it is held, however the block ends.

    An Xid is the driver's numbered report of a fault. For example, 79 is a GPU that fell off the bus.
    """

    def __init__(self, gpu_ids: Sequence[str]) -> None:
        self._handles = [handle_of(gpu_id) for gpu_id in gpu_ids]
        self.columns: dict[str, Any] = dict.fromkeys(("xid_errors", *_ECC_COLUMNS))

    def __enter__(self) -> Self:
        self._ecc_before = self._ecc_counts()
        self._events = ask("nvmlEventSetCreate") if self._handles else None
        self._hears_xids = self._events is not None and all(map(self._listen_to, self._handles))
        return self

    def __exit__(self, *error: object) -> None:
        if self._hears_xids:
            self.columns["xid_errors"] = self._drain_xids()
        if self._events is not None:
            ask("nvmlEventSetFree", self._events)
        for name, after in self._ecc_counts().items():
            if name in self._ecc_before:
                self.columns[name] = max(after - self._ecc_before[name], 0)  # a GPU's reset clears the count

    @property
    def had_a_fault(self) -> bool:
        """Whether a GPU may have stalled or computed wrongly. A corrected ECC error does neither."""
        return bool(self.columns["xid_errors"] or self.columns["ecc_uncorrected_errors"])

    @property
    def warnings(self) -> list[str]:
        """One sentence if there was an error, and otherwise none."""
        errors = [f"Xid {xid}" for xid in dict.fromkeys(self.columns["xid_errors"] or ())]
        for kind in ("uncorrected", "corrected"):
            if count := self.columns[f"ecc_{kind}_errors"]:
                errors.append(counted(count, f"{kind} ECC error"))
        return [f"The GPUs reported errors during this point: {', '.join(errors)}."] if errors else []

    def _listen_to(self, handle: Any) -> bool:
        try:  # not through `ask`, because this call returns None when it succeeds
            return bool(handle) and pynvml.nvmlDeviceRegisterEvents(handle, _XID_EVENT, self._events) is None
        except pynvml.NVMLError:
            return False

    def _drain_xids(self) -> list[int]:
        xids: list[int] = []
        while len(xids) < _MAX_XIDS and (event := ask("nvmlEventSetWait_v2", self._events, 0)):
            xids.append(event.eventData)
        return xids

    def _ecc_counts(self) -> dict[str, int]:
        """The totals that every GPU gives. Part of a sum would hide errors."""
        totals = {}
        for name, kind in _ECC_COLUMNS.items():
            counts = [
                handle and ask("nvmlDeviceGetTotalEccErrors", handle, kind, pynvml.NVML_VOLATILE_ECC)
                for handle in self._handles
            ]
            if counts and None not in counts:
                totals[name] = sum(counts)
        return totals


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
