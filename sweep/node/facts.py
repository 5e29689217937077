"""What a node has, and the part of it that one server gets."""

import os
import resource
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from sweep.node.gpus import Gpu, nvlink_domain, visible_gpus


@dataclass(frozen=True)
class NodeFacts:
    """The first five fields come from Ray's list of nodes. `inspect_node` fills in the rest on the node."""

    id: str
    name: str
    address: str = "127.0.0.1"
    declared_gpus: int = 0
    declared_type: str = ""
    gpus: tuple[Gpu, ...] = ()
    cpus: tuple[int, ...] = ()  # the threads of one core are side by side
    max_files: int = 0
    nvlink_domain: str = ""  # the nodes that NVLink joins share it; a label in Ray goes before NVML's word
    memory: int = 0  # the bytes that its servers may use in all


@dataclass(frozen=True)
class Slot:
    """The GPUs and CPUs of one node that a server has to itself."""

    node: str
    node_id: str = ""
    address: str = "127.0.0.1"
    gpu_ids: tuple[str, ...] = ()
    server_cpus: tuple[int, ...] = ()  # empty where there are too few to share out
    load_cpus: tuple[int, ...] = ()
    virtual: bool = False  # its GPUs exist only in a rehearsal
    lock_without_gpus: str = "CPU"  # what it locks if it has no GPUs; by default, the whole node
    peer_gpu_ids: tuple[str, ...] = ()  # those of the node's other workers, if KV passes between any of them

    @property
    def real_gpu_ids(self) -> tuple[str, ...]:
        return () if self.virtual else self.gpu_ids


def inspect_node(listed: NodeFacts, environ: Mapping[str, str]) -> NodeFacts:
    gpus = tuple(visible_gpus(environ))
    return replace(
        listed,
        name=socket.gethostname(),
        nvlink_domain=listed.nvlink_domain or (nvlink_domain(gpus[0].id) if gpus else ""),
        gpus=gpus,
        cpus=tuple(sorted(os.sched_getaffinity(0), key=lambda cpu: (_first_sibling(cpu), cpu))),
        max_files=resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        memory=min([psutil.virtual_memory().total, *cgroup_memory_limits(Path("/"))]),
    )


def cgroup_memory_limits(root: Path) -> Iterator[int]:
    """The limits that Slurm or Kubernetes has put on this process's control group, or on one above it."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            file = root / "sys/fs/cgroup" / controllers / folder.relative_to("/") / name
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                yield int(limit)


def has_amd_gpus() -> bool:
    return Path("/dev/kfd").exists()


def _first_sibling(cpu: int) -> int:
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return int(siblings.read_text().replace("-", ",").split(",")[0]) if siblings.exists() else cpu
