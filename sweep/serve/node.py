"""What a machine has, and the part of it that one server gets."""

import os
import resource
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sweep.gpus import Gpu, visible_gpus


@dataclass(frozen=True)
class Machine:
    hostname: str
    gpus: tuple[Gpu, ...]
    cpus: tuple[int, ...]  # the threads of one core are side by side
    most_files: int


@dataclass(frozen=True)
class Slot:
    node: str
    node_id: str = ""
    address: str = "127.0.0.1"
    gpu_ids: tuple[str, ...] = ()
    server_cpus: tuple[int, ...] = ()  # empty where there are too few to share out
    load_cpus: tuple[int, ...] = ()
    virtual: bool = False


def inspect_machine(environ: Mapping[str, str] = os.environ) -> Machine:
    cpus = sorted(os.sched_getaffinity(0), key=lambda cpu: (_first_sibling(cpu), cpu))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    return Machine(socket.gethostname(), tuple(visible_gpus(environ)), tuple(cpus), most_files)


def has_amd_gpus() -> bool:
    return Path("/dev/kfd").exists()


def _first_sibling(cpu: int) -> int:
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return int(siblings.read_text().replace("-", ",").split(",")[0]) if siblings.exists() else cpu
