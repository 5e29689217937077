"""Enroot: the command that starts a container, its .sqsh images, and the roots that are unpacked from them.

We change only the variables from which enroot takes its defaults, such as XDG_DATA_HOME. A site's
enroot.conf and the user's ENROOT_* variables therefore still decide.
"""

import hashlib
import os
import re
import shutil
import socket
import subprocess
import tempfile
import uuid
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

import psutil

from sweep.core.files import replacing, write_text
from sweep.core.redact import hide_argv
from sweep.model import digest
from sweep.node.facts import has_amd_gpus
from sweep.node.process import Command
from sweep.runtimes import inside
from sweep.runtimes.base import (
    CommandFailed,
    Installed,
    Launch,
    RuntimeUnavailable,
    build_lock,
    last_lines,
    run_briefly,
    run_to_end,
)
from sweep.runtimes.image_store import Image, ImageStore, Tool
from sweep.runtimes.registry import (
    DOCKER_HUB,
    ImageName,
    Offer,
    RegistryClient,
    RegistryError,
    architecture_of,
)

_CONFIG = Path(__file__).with_name("enroot_start.sh")
# A login shell and the user's home would bring in settings and packages that the image does not have.
_ISOLATED = {"ENROOT_LOGIN_SHELL": "n", "ENROOT_MOUNT_HOME": "n"}
_SHARED_WITH_PEERS = {"ENROOT_UNSHARE_PID": "n", "ENROOT_UNSHARE_IPC": "n"}  # for CUDA IPC
_WRONG_ARCHITECTURE = re.compile(r"architecture doesn't match the requested one: (\w+)")
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
# An import and a start both use overlayfs, which works badly or not at all on NFS, Lustre and GPFS.
_LOCAL_FILE_SYSTEMS = ("ext4", "xfs", "btrfs", "zfs", "tmpfs")


@dataclass(frozen=True)
class Enroot(Installed):
    kind: str = field(default="enroot", kw_only=True)
    root: str  # the name of the unpacked image
    folders: Mapping[str, str] = field(default_factory=dict)  # the variables by which enroot finds it

    def command(self, launch: Launch, environ: Mapping[str, str]) -> Command:
        restricted = _can_restrict_devices()
        visible = _visible_gpus(launch, restricted)
        settings = {**self.folders, **_ISOLATED, "ENROOT_RESTRICT_DEV": "y" if restricted else "n"}
        if launch.peer_gpu_ids:
            settings |= _SHARED_WITH_PEERS
        devices = [f"{device}:{device}" for device in inside.fabric_devices(launch)] if restricted else []

        def start(env: Mapping[str, str], scratch: bool) -> list[str]:
            mounts = [*devices, *inside.mounts(launch, scratch=scratch)]
            assignments = inside.assignments({**env, **visible})
            return [
                *("enroot", "start", "--rw", "--conf", str(_CONFIG)),
                *(word for mount in mounts for word in ("--mount", _fstab_line(mount))),
                *(word for assignment in assignments for word in ("--env", assignment)),
                *launch.runtime.options,
                *(self.root, *launch.argv),
            ]

        argv = start({**launch.private_env, **launch.env}, scratch=True)
        shown = ["env", *(f"{name}={value}" for name, value in settings.items())]
        shown += start(launch.typed_env, scratch=False)
        # Enroot's GPU hook prefers the host's variable to the container's.
        return Command(argv, {**environ, **settings, **visible, **inside.secrets(launch)}, hide_argv(shown))


def _can_restrict_devices() -> bool:
    """Enroot's small /dev has no place for AMD's GPUs, and it fails on a node that lacks these two."""
    return not has_amd_gpus() and all((inside.DEVICES / name).exists() for name in ("log", "mqueue"))


def _visible_gpus(launch: Launch, restricted: bool) -> dict[str, str]:
    if has_amd_gpus():
        return {"ROCR_VISIBLE_DEVICES": inside.gpus(launch.gpu_ids)}
    if not launch.gpu_ids:
        return {"NVIDIA_VISIBLE_DEVICES": "void"}
    if restricted:
        return {
            "NVIDIA_VISIBLE_DEVICES": inside.gpus(inside.nvidia_gpus(launch)),
            **inside.cuda_choice(launch),
        }
    # With the node's whole /dev, the container sees every GPU. CUDA chooses, as it does outside one.
    chosen = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(launch.gpu_ids)}
    return {"NVIDIA_VISIBLE_DEVICES": "all", **chosen}


def _fstab_line(mount: str) -> str:
    """With colons for spaces."""
    outside, place, *options = mount.replace(" ", r"\040").split(":")
    return f"{outside}:{place}:none:{','.join(['x-create=auto', 'rbind', *options])}"


class EnrootStore(ImageStore):
    def __init__(self, tool: Tool, image: str, environ: Mapping[str, str], architecture: str) -> None:
        super().__init__(tool, image, environ, architecture)
        self._folders = _default_folders(environ, self.folder)
        self.environ = {**environ, **self._folders}

    def install(self, image: Image) -> Generator[str, None, Installed]:
        build = image.digest or self._checksum(Path(image.location))
        root = yield from self._unpack(image.location, build)
        return Enroot(build, root, self._folders, pin=image.pin)

    def share(self, image: Image) -> Generator[str, None, None]:
        yield f"{self.image} is ready as {image.location}."

    def _own(self) -> Image | None:
        if not self.image.lower().endswith(".sqsh"):
            return None
        if not Path(self.image).is_file():
            raise RuntimeUnavailable(f"There is no image file {self.image}.", "Correct server.image.")
        with Path(self.image).open("rb") as file:
            if file.read(4) != b"hsqs":
                raise RuntimeUnavailable(
                    f"{self.image} is not a squashfs image.", "Make it again with `enroot import`."
                )
        self._require_architecture(self._architectures_in(self.image))
        return Image(self.image, in_registry=False)

    def _find(self, pin: str) -> Image | None:
        file = self._file(pin, ".sqsh")
        return Image(str(file), pin) if file.exists() else None

    def _describe(self, pin: str | None) -> Offer:
        wait_s = self._lookup_s()
        scheme = "http" if _uses_http(self.environ) else "https"
        client = RegistryClient(self.name, login_for(self.name, self.environ), scheme, wait_s)
        if self.version < (4,):  # it has no `digest` command
            return client.describe(self.name.reference(pin), self.architecture)
        answer = run_briefly(["enroot", "digest", *self._address(pin)], self.environ, wait_s)
        if answer.returncode:
            said = last_lines(answer.stderr)
            raise RegistryError.read(said) or RuntimeUnavailable(
                f"enroot cannot look up {self.image} ({said}).",
                "Check server.image, and that `enroot list` works for this user.",
            )
        found = answer.stdout.strip()
        if not self._holds(Offer(found)):
            with suppress(RegistryError):  # Enroot may have a proxy or a certificate that we lack.
                return client.describe(self.name.reference(pin), self.architecture)
        return Offer(found)

    def _fetch(self, pin: str | None) -> Generator[str, None, Image]:
        offer = self._describe(pin)
        self._require_architecture(offer.architectures)
        wanted = pin or self.name.digest or str(offer.digest)
        file = self._file(wanted, ".sqsh")
        with build_lock(file):
            if not file.exists():
                yield f"Importing {self.name.for_docker(wanted)} into {file}."
                yield from self._import(wanted, file)
        return Image(str(file), wanted)

    def _holds(self, offer: Offer) -> bool:
        return bool(offer.digest and self._find(offer.digest))

    def _how_to_log_in(self) -> str:
        hosts = " and ".join(_login_hosts(self.name))
        return f"add `machine HOST login USER password KEY` for {hosts} to enroot's .credentials"

    def _address(self, pin: str | None) -> list[str]:
        return ["--arch", self.architecture, self.name.for_enroot(pin)]

    def _import(self, pin: str, file: Path) -> Generator[str, None, None]:
        with replacing(file) as partial, _import_folders(self.environ, file) as folders:
            settings = [f"{name}={value}" for name, value in folders.items()]
            command = ["env", *settings, "enroot", "import", "--output", str(partial), *self._address(pin)]
            for line in self._download(command, f"Importing {self.image}"):
                if wrong := _WRONG_ARCHITECTURE.search(line):  # Enroot only warns.
                    self._require_architecture([architecture_of(wrong[1])])
                if not line.startswith("\t"):  # the statistics of mksquashfs
                    yield line

    def _unpack(self, file: str, build: str) -> Generator[str, None, str]:
        """Enroot also lists a root that is half unpacked, or that a cleaner of /tmp has thinned out.

        So each root gets a mark when it is whole, which holds the number of its files.
        """
        owner = digest(build, self.architecture, str(self.folder), socket.gethostname())
        with build_lock(self.folder / f"sweep-{owner}"):
            for root in self._roots():
                if root.startswith(f"sweep-{owner}"):
                    mark = self.folder / f"{root}.whole"
                    if mark.exists() and self._count_files(root) >= int(mark.read_text() or 0):
                        return root
                    run_briefly(["enroot", "remove", "--force", root], self.environ)
            root = f"sweep-{owner}-{uuid.uuid4().hex[:6]}"  # A site may wipe its roots, and not our marks.
            yield f"Unpacking {self.image}."
            create = ["enroot", "create", "--name", root, file]
            yield from run_to_end(create, self.environ, f"Unpacking {self.image}", report_silence=True)
            write_text(self.folder / f"{root}.whole", str(self._count_files(root)))
        return root

    def _count_files(self, root: str) -> int:
        """It is 0 for a root in the site's own place. Enroot adds its .lock at the first start."""
        folder = Path(self._folders["XDG_DATA_HOME"], "enroot", root)
        return sum(name != ".lock" for _, _, files in os.walk(folder) for name in files)

    def _roots(self) -> list[str]:
        answer = run_briefly(["enroot", "list"], self.environ)
        if answer.returncode:
            raise CommandFailed("enroot list", last_lines(answer.stderr))
        return answer.stdout.split()

    def _checksum(self, file: Path) -> str:
        note = self.folder / f"{digest(self.image, file.stat().st_mtime_ns)}.sha256"
        with build_lock(note):
            if not (note.exists() and note.stat().st_size):
                with file.open("rb") as content:
                    note.write_text(hashlib.file_digest(content, "sha256").hexdigest())
            return f"sqsh:{note.read_text()}"

    def _architectures_in(self, file: str) -> list[str]:
        """A .sqsh file does not state its architecture, but its programs do. Empty if unknown."""
        if not (unsquashfs := shutil.which("unsquashfs", path=self.environ.get("PATH"))):
            return []
        program = subprocess.run([unsquashfs, "-cat", file, "usr/bin/env"], capture_output=True).stdout
        if not program.startswith(b"\x7fELF"):
            return []
        machine = _ELF_MACHINES.get(int.from_bytes(program[18:20], "little"))
        return [machine] if machine else []


def _default_folders(environ: Mapping[str, str], images: Path) -> dict[str, str]:
    folders = {"XDG_DATA_HOME": str(_roots_folder(environ, images))}  # in place of the home folder
    # A batch job has no such folder, or inherits the login node's, and enroot's fallback needs root.
    if not os.access(environ.get("XDG_RUNTIME_DIR", ""), os.W_OK):
        folders["XDG_RUNTIME_DIR"] = f"{tempfile.gettempdir()}/inference-sweep-{os.getuid()}"
    return folders


def _roots_folder(environ: Mapping[str, str], images: Path) -> Path:
    """A folder on the node's own disk. Once it has been made, it stays the one however the disks fill."""
    if _is_local(images):
        return images / "roots"
    name, scratch = f"inference-sweep-roots-{os.getuid()}", _scratch_folders(environ)
    parent = next((each for each in scratch if (each / name).exists()), None) or _roomiest_local(scratch)
    if parent is None:
        return images / "roots"
    (folder := parent / name).mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise RuntimeUnavailable(f"{folder} belongs to another user.", "Have it removed.")
    return folder


def _scratch_folders(environ: Mapping[str, str]) -> list[Path]:
    return [Path(environ.get("TMPDIR") or "/tmp"), Path("/var/tmp")]


@contextmanager
def _import_folders(environ: Mapping[str, str], file: Path) -> Iterator[dict[str, str]]:
    """Room for the downloaded layers and for their contents, until the import of `file` is over."""
    layers = file.with_suffix(".layers")  # What an interrupted import had downloaded is used again.
    layers.mkdir(exist_ok=True)
    room = _roomiest_local([file.parent, *_scratch_folders(environ)])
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


def _uses_http(environ: Mapping[str, str]) -> bool:
    return environ.get("ENROOT_ALLOW_HTTP", "").lower() not in ("", "n", "no", "f", "false")


def _login_hosts(name: ImageName) -> list[str]:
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
        if host in _login_hosts(name):
            return user, Template(password).safe_substitute(environ)
    return None
