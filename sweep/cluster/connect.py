"""Starts a private Ray, or joins a cluster. Ray is imported only once its settings are in place."""

import logging
import os
import secrets
import shutil
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

from sweep.cluster import ray_settings
from sweep.config.run import ClusterSettings
from sweep.core.errors import UsageError
from sweep.node.actors import Cluster

_SILENT: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def connected(cluster: ClusterSettings) -> Iterator[Cluster]:
    os.environ.update(ray_settings.QUIET | ray_settings.NO_ADDRESS_LOOKUP)
    terminate = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        if cluster.kind == "ray":
            _join(_find(cluster.address), stack)
        else:
            _start(stack)
        signal.signal(signal.SIGTERM, terminate)  # Ray put its own in place
        from sweep.cluster.ray_cluster import RayCluster

        yield RayCluster()


def _start(stack: ExitStack) -> None:
    folder = ray_settings.private_folder()
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(ray_settings.node_settings(folder), RAY_AUTH_TOKEN=secrets.token_hex(32))
    try:
        import ray

        stack.callback(ray.shutdown)
        ray.init(
            address="local",
            num_cpus=ray_settings.CPUS,
            num_gpus=0,  # the runner hands them out itself, and nobody else can join
            include_dashboard=False,
            object_store_memory=ray_settings.OBJECT_STORE_BYTES,
            _temp_dir=folder,
            **_SILENT,
        )
    finally:
        os.environ["HOME"] = os.environ[ray_settings.REAL_HOME]


def _find(address: str) -> str:
    """Returns the address of a cluster that answers, or raises UsageError.

    Ray's own search is not used. It would join any Ray on the machine, and retry a dead one for minutes.
    """
    if address == "auto":
        folder = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
        note = Path(folder, "ray/ray_current_cluster")  # `ray start` writes it
        address = os.environ.get("RAY_ADDRESS") or (note.read_text().strip() if note.exists() else "")
    if not address:
        raise UsageError(
            "cluster=ray found no Ray cluster on this machine. Name one with cluster.address=HOST:PORT, "
            "or start one with a file of launch/ (docs/reference/cluster.md)."
        )
    try:
        ray_settings.knock(address)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot reach a Ray cluster at {address}: {error}.") from None
    if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        raise UsageError(f"This machine is no node of the Ray cluster at {address}. Run the sweep on one.")
    return address


def _join(address: str, stack: ExitStack) -> None:
    import ray

    stack.callback(ray.shutdown)
    try:
        ray.init(address=address, **_SILENT)
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        raise UsageError(
            f"Cannot join the Ray cluster at {address}: {str(error).strip() or 'no answer.'}\n"
            "The sweep must run on one of its nodes, with its token and its versions of Ray and Python."
        ) from None
