"""Where enroot keeps its files, and its login.

We change only the variables from which enroot takes its defaults, such as XDG_DATA_HOME. A site's
enroot.conf and the user's ENROOT_* variables therefore still decide.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from string import Template

import psutil

from sweep.runtimes.image_name import DOCKER_HUB, ImageName

# An import stacks the layers with overlayfs, whose markers NFS and Lustre cannot store.
_LOCAL_FILE_SYSTEMS = ("ext4", "xfs", "btrfs", "zfs", "tmpfs")


def default_folders(environ: Mapping[str, str], images: Path) -> dict[str, str]:
    folders = {"XDG_DATA_HOME": str(images / "roots")}  # in place of the home folder
    # A batch job has no such folder, or inherits the login node's, and enroot's fallback needs root.
    if not os.access(environ.get("XDG_RUNTIME_DIR", ""), os.W_OK):
        folders["XDG_RUNTIME_DIR"] = f"{tempfile.gettempdir()}/inference-sweep-{os.getuid()}"
    return folders


@contextmanager
def import_folders(environ: Mapping[str, str], file: Path) -> Iterator[dict[str, str]]:
    """Room for the downloaded layers and for their contents, until the import of `file` is over."""
    layers = file.with_suffix(".layers")  # What an interrupted import had downloaded is used again.
    layers.mkdir(exist_ok=True)
    room = _roomiest_local([file.parent, Path(environ.get("TMPDIR") or "/tmp"), Path("/var/tmp")])
    with tempfile.TemporaryDirectory(
        prefix="sweep-import-", dir=room, ignore_cleanup_errors=True
    ) as contents:
        yield {"XDG_CACHE_HOME": str(layers), "TMPDIR": contents}
    shutil.rmtree(layers, ignore_errors=True)


def _roomiest_local(folders: list[Path]) -> Path | None:
    local = [folder for folder in folders if os.access(folder, os.W_OK) and _is_local(folder)]
    return max(local, key=lambda folder: shutil.disk_usage(folder).free, default=None)


def _is_local(folder: Path) -> bool:
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    return (
        next((kinds[path] for path in (folder, *folder.parents) if path in kinds), "") in _LOCAL_FILE_SYSTEMS
    )


def uses_http(environ: Mapping[str, str]) -> bool:
    return environ.get("ENROOT_ALLOW_HTTP", "").lower() not in ("", "n", "no", "f", "false")


def login_hosts(name: ImageName) -> list[str]:
    if name.registry == DOCKER_HUB:
        return ["auth.docker.io", "registry-1.docker.io"]
    return [name.registry.partition(":")[0]]


def login_for(name: ImageName, environ: Mapping[str, str]) -> tuple[str, str] | None:
    """The user and password in enroot's .credentials, where a password may be a $VARIABLE."""
    config = Path(environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "enroot")
    file = Path(environ.get("ENROOT_CONFIG_PATH") or config, ".credentials")
    if not file.exists():
        return None
    for host, user, password in re.findall(
        r"(?m)^\s*machine\s+(\S+)\s+login\s+(\S+)\s+password\s+(\S+)", file.read_text()
    ):
        if host in login_hosts(name):
            return user, Template(password).safe_substitute(environ)
    return None
