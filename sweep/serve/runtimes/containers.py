"""Engines in images: Docker, Podman and enroot."""

import hashlib
import re
import shutil
import subprocess
import uuid
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path

from sweep.errors import Failure
from sweep.gpus import uuid_of
from sweep.paths import cache_dir
from sweep.plan.values import Runtime, digest
from sweep.redact import hide_argv, is_secret
from sweep.serve.node import has_amd_gpus
from sweep.serve.process import Command
from sweep.serve.runtimes.base import Installed, Launch, alone_with, run_to_end

TOOLS = ("enroot", "docker", "podman")
# Not /workspace, where some images keep the engine.
_SOURCE = "/sweep-source"


@dataclass(frozen=True)
class Container(Installed):
    tool: str
    image: str  # an id, so that a tag that moves during a sweep changes nothing

    @property
    def kind(self) -> str:
        return self.tool

    def command(self, launch: Launch, environ: Mapping[str, str]) -> Command:
        def run(image: str, own: list[str], env: Mapping[str, str]) -> list[str]:
            return [
                *(self.tool, "run", "--rm", "--network=host", "--ipc=host", *own),
                *(["--ulimit=memlock=-1"] if self.tool == "docker" else []),
                *self._gpu_options(launch),
                *(f"--volume={mount}" for mount in _mounts(launch)),
                *(f"--env={word}" for word in _assignments(launch, env)),
                *launch.runtime.options,
                *(f"--entrypoint={launch.argv[0]}", image, *launch.argv[1:]),
            ]

        own = [f"--name={launch.name}"]
        if launch.scratch:
            own.append(f"--volume={launch.scratch}:{launch.scratch}")
        if launch.cpus and self.tool == "docker":  # its daemon's children do not inherit our CPUs
            own.append(f"--cpuset-cpus={','.join(map(str, launch.cpus))}")
        argv = run(self.image, own, {**launch.private_env, **launch.env})
        shown = run(str(launch.runtime.image), [], launch.env)
        cleanup = [self.tool, "rm", "--force", launch.name]
        return Command(argv, {**environ, **_secrets(launch)}, hide_argv(shown), cleanup)

    def outside_pid(self, name: str, environ: Mapping[str, str]) -> int | None:
        pid = _ask([self.tool, "inspect", "--format={{.State.Pid}}", name], environ)
        return int(pid) if pid else None

    def _gpu_options(self, launch: Launch) -> list[str]:
        ids = _gpus(launch)
        if not ids:
            return []
        if has_amd_gpus():
            return [
                "--device=/dev/kfd",
                "--device=/dev/dri",
                "--group-add=video",
                f"--env=ROCR_VISIBLE_DEVICES={ids}",
            ]
        if self.tool == "docker":
            return [f'--gpus="device={ids}"']  # Docker reads this as CSV, so the quotes are its own
        return [f"--device=nvidia.com/gpu={gpu_id}" for gpu_id in ids.split(",")]


@dataclass(frozen=True)
class Enroot(Installed):
    root: str  # the name of the unpacked image
    script: str

    @property
    def kind(self) -> str:
        return "enroot"

    def command(self, launch: Launch, environ: Mapping[str, str]) -> Command:
        visible = {"NVIDIA_VISIBLE_DEVICES": _gpus(launch) or "void"}
        if has_amd_gpus():
            visible = {"ROCR_VISIBLE_DEVICES": _gpus(launch)}

        def start(own: list[str], env: Mapping[str, str]) -> list[str]:
            env = {**env, **visible}
            return [
                *("enroot", "start", "--rw", "--rc", self.script, *own),
                *(word for mount in _mounts(launch) for word in ("--mount", _enroot_mount(mount))),
                *(word for assignment in _assignments(launch, env) for word in ("--env", assignment)),
                *launch.runtime.options,
                *(self.root, *launch.argv),
            ]

        own = ["--mount", _enroot_mount(f"{launch.scratch}:{launch.scratch}")] if launch.scratch else []
        argv = start(own, {**launch.private_env, **launch.env})
        # Enroot's GPU hook prefers the host's variable to the container's.
        return Command(argv, {**environ, **visible, **_secrets(launch)}, hide_argv(start([], launch.env)))


def stage_container(runtime: Runtime, environ: Mapping[str, str]) -> Generator[str, None, Installed]:
    wanted = TOOLS if runtime.kind == "container" else (runtime.kind,)
    tool = next((tool for tool in wanted if shutil.which(tool, path=environ.get("PATH"))), None)
    if tool is None:
        raise Failure(
            "setup_failed",
            f"The image {runtime.image} needs {' or '.join(wanted)}, which is not installed here. "
            "runtime=host and runtime=venv need no container.",
        )
    image = str(runtime.image)
    if tool == "enroot":
        return (yield from _stage_enroot(image, environ))
    inspect = [tool, "image", "inspect", "--format={{.Id}} {{range .RepoDigests}}{{.}} {{end}}", image]
    if not _ask(inspect, environ):
        yield f"Pulling {image}."
        yield from run_to_end([tool, "pull", _with_registry(image)], environ, f"Pulling {image}")
    if not (found := _ask(inspect, environ)):
        raise Failure("setup_failed", f"{tool} pulled {image}, but does not know it by that name.")
    image_id, *names = found.split()
    return Container(min((name.partition("@")[2] for name in names), default=image_id), tool, image_id)


def _stage_enroot(image: str, environ: Mapping[str, str]) -> Generator[str, None, Installed]:
    folder = cache_dir() / "images"
    squashed = Path(image) if image.endswith(".sqsh") else folder / f"{digest(image)}.sqsh"
    if image.endswith(".sqsh") and not squashed.exists():
        raise Failure("setup_failed", f"There is no image file {image}.")
    with alone_with(folder / digest(image)):
        if not squashed.exists():
            yield f"Importing {image} into {squashed}."
            partial = squashed.with_suffix(".partial")
            partial.unlink(missing_ok=True)
            command = ["enroot", "import", "--output", str(partial), _enroot_address(image)]
            yield from run_to_end(command, environ, "enroot import")
            partial.replace(squashed)
        checksum = _checksum(squashed, folder / f"{digest(image, squashed.stat().st_mtime_ns)}.sha256")
        root = yield from _unpack(squashed, f"sweep-{digest(image, checksum)}", folder, environ)
    return Enroot(f"sqsh:{checksum}", root, str(folder / f"{root}.sh"))


def _checksum(squashed: Path, note: Path) -> str:
    if not (note.exists() and note.stat().st_size):
        with squashed.open("rb") as file:
            note.write_text(hashlib.file_digest(file, "sha256").hexdigest())
    return note.read_text()


def _unpack(
    squashed: Path, prefix: str, folder: Path, environ: Mapping[str, str]
) -> Generator[str, None, str]:
    """Enroot unpacks in place, and lists what it left half done. A root is whole once it has its script."""
    for root in _ask(["enroot", "list"], environ).split():
        if root.startswith(prefix):
            if (folder / f"{root}.sh").exists():
                return root
            _ask(["enroot", "remove", "--force", root], environ)
    root = f"{prefix}-{uuid.uuid4().hex[:6]}"  # nodes may share `folder` but not their roots
    yield from run_to_end(["enroot", "create", "--name", root, str(squashed)], environ, "enroot create")
    (folder / f"{root}.sh").write_text('exec "$@"\n')  # in place of the image's entry point
    return root


def _enroot_address(image: str) -> str:
    """docker://[REGISTRY#]NAME[:TAG], where a digest stands as the tag."""
    registry, _, name = _with_registry(image).partition("/")
    if "@" in name:
        name = re.sub(r"(:[^@]*)?@", ":", name)
    return f"docker://{name}" if registry == "docker.io" else f"docker://{registry}#{name}"


def _ask(argv: list[str], environ: Mapping[str, str]) -> str:
    return subprocess.run(argv, env=environ, capture_output=True, text=True).stdout.strip()


def _with_registry(image: str) -> str:
    """Podman assumes none."""
    first, slash, _ = image.partition("/")
    return image if slash and ("." in first or ":" in first or first == "localhost") else f"docker.io/{image}"


def _gpus(launch: Launch) -> str:
    """By UUID: inside a Slurm job, GPU 0 need not be the one that Docker's daemon or CDI calls 0."""
    return ",".join(map(uuid_of, launch.gpu_ids))


def _mounts(launch: Launch) -> list[str]:
    source = [f"{launch.runtime.source}:{_SOURCE}"] if launch.runtime.source else []
    return [
        *(f"{folder}:{folder}" for folder in dict.fromkeys(launch.folders)),
        *source,
        *launch.runtime.mounts,
    ]


def _enroot_mount(mount: str) -> str:
    """A line of fstab, with colons for spaces."""
    outside, inside, *options = mount.replace(" ", r"\040").split(":")
    return f"{outside}:{inside}:none:{','.join(['x-create=auto', 'rbind', *options])}"


def _assignments(launch: Launch, env: Mapping[str, str]) -> list[str]:
    """A secret is passed by name, which keeps it out of the list of processes."""
    env = {**env, **({"PYTHONPATH": _SOURCE} if launch.runtime.source else {})}
    return [name if is_secret(name) else f"{name}={value}" for name, value in env.items()]


def _secrets(launch: Launch) -> dict[str, str]:
    return {name: value for name, value in launch.env.items() if is_secret(name)}
