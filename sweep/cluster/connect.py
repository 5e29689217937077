"""Starts a private Ray, or joins a cluster."""

import logging
import os
import secrets
import signal
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from sweep.errors import UsageError
from sweep.plan.config import ClusterSettings

REAL_HOME = "SWEEP_REAL_HOME"

# Ray reads these as it is imported.
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or else, under `uv run`, it uploads the working directory
}
_PRIVATE = {
    # Despite its name, this keeps Ray on loopback. Otherwise it picks its address by way of public DNS.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # it would count an engine's memory, and kill our actor for it
}
_OBJECT_STORE_BYTES = 512 * 2**20


@contextmanager
def connected(cluster: ClusterSettings) -> Iterator[None]:
    private = cluster.kind != "ray"
    os.environ.update(_QUIET | (_PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)} if private else {}))
    import ray

    terminate = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        common: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if private:
            with _borrowed_home(stack):
                # No GPUs: the runner hands them out itself, and nobody else can join.
                ray.init(
                    address="local",
                    num_cpus=min(os.cpu_count() or 1, 4),
                    num_gpus=0,
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    **common,
                )
        else:
            try:
                ray.init(address=cluster.address, **common)
            except (ConnectionError, ray.exceptions.RayError) as error:
                raise UsageError(
                    f"Cannot join the Ray cluster at cluster.address={cluster.address}: {error}"
                ) from None
        signal.signal(signal.SIGTERM, terminate)  # Ray put its own in place
        yield


@contextmanager
def _borrowed_home(stack: ExitStack) -> Iterator[None]:
    """Ray's head asks cloud metadata servers where it is, unless its home holds a bootstrap config."""
    home = stack.enter_context(tempfile.TemporaryDirectory(prefix="sweep-ray-"))
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    real = str(Path.home())
    os.environ.update({REAL_HOME: real, "HOME": home, "PYTHONUSERBASE": site.getuserbase()})
    try:
        yield
    finally:
        os.environ["HOME"] = real
