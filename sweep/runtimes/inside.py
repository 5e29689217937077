"""What a container gets from its node, whichever tool runs it: folders, devices and variables."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from sweep.core.redact import is_secret
from sweep.node.gpus import index_of, uuid_of
from sweep.runtimes.base import Launch

DEVICES = Path("/dev")
# InfiniBand, NVLink between the trays of a GB200 or GB300 rack (IMEX), and GDRCopy.
_FABRIC_DEVICES = ("infiniband", "nvidia-caps-imex-channels", "gdrdrv")


def gpus(gpu_ids: Sequence[str]) -> str:
    """By UUID: inside a Slurm job, GPU 0 need not be the one that Docker's daemon or CDI calls 0."""
    return ",".join(map(uuid_of, gpu_ids))


def nvidia_gpus(launch: Launch) -> list[str]:
    """CUDA IPC reaches only the GPUs whose devices are in the container. Without it, KV leaves NVLink."""
    return sorted([*launch.gpu_ids, *launch.peer_gpu_ids], key=index_of)


def cuda_choice(launch: Launch) -> dict[str, str]:
    """Keeps the engine off its peers' GPUs. Engines want numbers here, which count within the container."""
    if not launch.peer_gpu_ids:
        return {}
    places = map(nvidia_gpus(launch).index, launch.gpu_ids)
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, places))}


def fabric_devices(launch: Launch) -> list[str]:
    """Those that this node has. Docker and Podman refuse an empty folder of devices."""
    paths = [DEVICES / name for name in _FABRIC_DEVICES] if launch.gpu_ids else []
    return [str(path) for path in paths if path.exists() and (not path.is_dir() or any(path.iterdir()))]


def mounts(launch: Launch, *, scratch: bool) -> list[str]:
    """OUTSIDE:INSIDE[:OPTIONS], once for each place inside, and each folder before those within it."""
    folders = [*launch.folders, *([launch.scratch] if scratch and launch.scratch else [])]
    every = [*(f"{folder}:{folder}" for folder in folders), *launch.runtime.mounts]
    by_place = {Path(mount.split(":")[1]): mount for mount in every}
    return [by_place[place] for place in sorted(by_place)]


def assignments(env: Mapping[str, str]) -> list[str]:
    """A secret is passed by name, which keeps it out of the list of processes."""
    return [name if is_secret(name, value) else f"{name}={value}" for name, value in env.items()]


def secrets(launch: Launch) -> dict[str, str]:
    env = {**launch.private_env, **launch.env}
    return {name: value for name, value in env.items() if is_secret(name, value)}
