"""Keeps a Ray that the runner starts private, quiet and small."""

import os
import site
import socket
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from sweep.core.errors import UsageError
from sweep.core.files import absolute

_CONNECT_S = 5
_MAX_SOCKET_PATH = 107  # bytes, on Linux
_LONGEST_SOCKET = "sweep-ray-12345678/session_2000-01-01_00-00-00_000000_4194304/sockets/plasma_store"
REAL_HOME = "SWEEP_REAL_HOME"
OBJECT_STORE_BYTES = 512 * 2**20
CPUS = min(os.cpu_count() or 1, 4)  # our actors ask for none, and Ray starts an idle worker for each

# Ray reads these as it is imported.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or else, under `uv run`, it uploads the working directory
}
# Despite its name, this keeps Ray from picking its address by way of public DNS: it takes loopback.
NO_ADDRESS_LOOKUP = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def private_folder() -> str:
    """Makes a folder for a node's sockets and logs. TMPDIR is not used, as a socket's path must be short."""
    parent = absolute(os.environ.get("RAY_TMPDIR") or "/tmp")
    if len(bytes(parent / _LONGEST_SOCKET)) > _MAX_SOCKET_PATH:
        print("warning: RAY_TMPDIR is too long for the paths of Ray's sockets. Using /tmp.", file=sys.stderr)
        parent = Path("/tmp")
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return tempfile.mkdtemp(prefix="sweep-ray-", dir=parent)
    except OSError as error:
        raise UsageError(
            f"Cannot write to {parent}: {error.strerror}. Set RAY_TMPDIR to another folder."
        ) from None


def node_settings(folder: str) -> dict[str, str]:
    """The environment variables for a Ray node that keeps its files in `folder`.

    The folder also becomes Ray's home. Unless it finds a bootstrap config there, Ray's head asks cloud
    metadata servers where it is running.
    """
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return QUIET | {
        "HOME": folder,
        REAL_HOME: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_MODE": "token",
        "RAY_memory_monitor_refresh_ms": "0",  # it would count an engine's memory, and kill our actor for it
        "RAY_worker_niceness": "0",  # engines and the load generator would inherit Ray's 15
    }


def knock(address: str) -> None:
    """Raises OSError unless something listens at HOST:PORT."""
    parts = urlsplit(f"//{address}")
    if not (parts.hostname and parts.port):
        raise ValueError("it should look like HOST:PORT")
    socket.create_connection((parts.hostname, parts.port), _CONNECT_S).close()
