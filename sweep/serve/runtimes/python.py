"""Engines that run as plain processes: the host's own, a cached environment's, and the stand-in."""

import os
import shutil
import subprocess
import sys
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import sweep
from sweep.paths import cache_dir
from sweep.plan.values import Runtime, Server, digest
from sweep.redact import hide_argv
from sweep.serve.node import has_amd_gpus
from sweep.serve.process import Command
from sweep.serve.runtimes.base import Installed, Launch, Unready, alone_with, own_architecture, run_to_end

_INSTALLED = "installed.txt"  # written last, so it also marks the environment as whole
# Compiling a whole environment takes minutes, so its first boot saves the bytecode of what it imports.
# Without bytecode, every boot would take five times as long.
_NOT_FOR_A_VENV = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
_ASK_VERSION = """
import importlib.metadata as metadata, sys
names = (sys.argv[1], sys.argv[1] + "-cpu")
print(next((found.version for found in metadata.distributions() if found.name in names), ""))
"""


@dataclass(frozen=True)
class Environment(Installed):
    programs: str  # what goes first on PATH
    kind: str = field(default="host", kw_only=True)

    def command(self, launch: Launch, environ: Mapping[str, str]) -> Command:
        env = dict(launch.env)
        withheld = _NOT_FOR_A_VENV if self.kind == "venv" else ()
        inherited = {name: value for name, value in environ.items() if name not in withheld}
        if launch.runtime.source:
            paths = [launch.runtime.source, (inherited | env).get("PYTHONPATH")]
            env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        path = os.pathsep.join([self.programs, environ.get("PATH", os.defpath)])
        visible = "ROCR_VISIBLE_DEVICES" if has_amd_gpus() else "CUDA_VISIBLE_DEVICES"
        # NVML counts GPUs by their place on the bus; CUDA does only when told to.
        placed = {"PATH": path, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", visible: ",".join(launch.gpu_ids)}
        argv = [shutil.which(launch.argv[0], path=path) or launch.argv[0], *launch.argv[1:]]
        shown = ["env", *(f"{name}={value}" for name, value in env.items())] if env else []
        return Command(argv, {**launch.private_env, **inherited, **env, **placed}, hide_argv([*shown, *argv]))


class StandIn(Installed):
    def command(self, launch: Launch, environ: Mapping[str, str]) -> Command:
        argv = [sys.executable, "-m", "sweep.stand_in", *launch.argv]
        if launch.listens_at:
            argv += ["--host", launch.listens_at[0], "--port", str(launch.listens_at[1])]
        here = {"PYTHONPATH": str(Path(sweep.__file__).parent.parent)}
        shown = ["env", *(f"{name}={value}" for name, value in launch.env.items())] if launch.env else []
        return Command(argv, {**environ, **launch.env, **here}, hide_argv([*shown, *launch.argv]))


def stage_host(server: Server, environ: Mapping[str, str]) -> Installed:
    """Looks beside the runner first, then on PATH."""
    program, *arguments = server.argv
    router = server.routed_by if server.role == "router" else None
    package = program if server.role == "discovery" else (router and router.package) or str(server.engine)
    module = f"-m {package.replace('-', '_')}."
    for path in (str(Path(sys.executable).parent), environ.get("PATH", os.defpath)):
        if not (found := shutil.which(program, path=path)):
            continue
        folder = Path(found).absolute().parent
        is_python = Path(found).name.startswith("python")
        python = found if is_python else shutil.which("python3", path=folder) or sys.executable
        version = _version(python, package, environ)
        runs_the_package = is_python and " ".join(arguments[:2]).startswith((module, "-m dynamo."))
        if version or not runs_the_package or server.runtime.source:
            # With /usr/bin first, `numactl python3 ...` would get the system's Python in place of the user's.
            is_wrapper = not is_python and program != package and "/" not in program
            return Environment(
                f"{package} {version or 'of unknown version'}", path if is_wrapper else str(folder)
            )
    remedy = "Add runtime=venv to have it installed in a cached environment, or install "
    remedy += f"the [{package}] extra." if package == server.engine else "it beside the runner."
    if server.role == "discovery":
        remedy = (
            "Put it on every node's PATH, or give an image for it in a recipe with `when: {role: discovery}`."
        )
    raise Unready(f"{package} is not installed here.", remedy)


def _version(python: str, engine: str, environ: Mapping[str, str]) -> str:
    return subprocess.run(
        [python, "-c", _ASK_VERSION, engine], env=environ, capture_output=True, text=True
    ).stdout.strip()


def venv_folder(runtime: Runtime, environ: Mapping[str, str], architecture: str) -> Path:
    wanted = (runtime.requirements, runtime.bare_requirements, runtime.skip_packages)
    return cache_dir(environ) / "venvs" / digest(wanted, sys.version_info[:2], architecture)


def is_built(folder: Path) -> bool:
    return (folder / _INSTALLED).exists() and (folder / "bin/python").exists()


def stage_venv(runtime: Runtime, environ: Mapping[str, str]) -> Generator[str, None, Installed]:
    folder = venv_folder(runtime, environ, own_architecture())
    with alone_with(folder):
        if not is_built(folder):
            yield from _build(runtime, folder, environ)
    installed = folder / _INSTALLED
    pins = " ".join(word for word in hide_argv(runtime.requirements) if not word.startswith("-"))
    return Environment(f"{pins} ({digest(installed.read_text())[:8]})", str(folder / "bin"), kind="venv")


def _build(runtime: Runtime, folder: Path, environ: Mapping[str, str]) -> Generator[str, None, None]:
    from uv import find_uv_bin

    names = " ".join(hide_argv(runtime.requirements))
    yield f"Installing {names} into {folder}. This is done once."
    uv, python = find_uv_bin(), ("--python", str(folder / "bin/python"))
    shutil.rmtree(folder, ignore_errors=True)
    list(
        run_to_end([uv, "venv", "--no-project", "--python", sys.executable, str(folder)], environ, "uv venv")
    )
    skipped = folder / "skipped.txt"
    skipped.write_text("\n".join(runtime.skip_packages))
    install = [uv, "pip", "install", *python]
    steps = [
        [*install, *(["--excludes", str(skipped)] if runtime.skip_packages else []), *runtime.requirements]
    ]
    if runtime.bare_requirements:
        steps.append([*install, "--no-deps", *runtime.bare_requirements])
    for step in steps:
        lines = run_to_end(step, environ, f"Installing {names}")
        yield from (
            f"  {line}" for line in lines if line.startswith(("Resolved", "Downloading", "Installed"))
        )
    frozen = "\n".join(run_to_end([uv, "pip", "freeze", "--quiet", *python], environ, "uv pip freeze"))
    size = sum(path.lstat().st_size for path in folder.rglob("*"))
    (folder / _INSTALLED).write_text(frozen)
    yield f"Installed {size / 1e9:.1f} GB."
