"""Engines that run as plain processes, and Python packages that are laid over a runtime of any kind."""

import json
import os
import re
import shutil
import sys
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from uv import find_uv_bin

from sweep.core.files import PACKAGE, cache_dir, replacing
from sweep.core.redact import hide_argv
from sweep.model import Runtime, Server, digest
from sweep.node.facts import has_amd_gpus
from sweep.node.process import Command
from sweep.runtimes.base import (
    Installed,
    Launch,
    Overlay,
    RuntimeUnavailable,
    build_lock,
    own_architecture,
    run_briefly,
    run_to_end,
    silently,
)

_INSTALLED = "installed.txt"  # written last, so it also marks the environment as whole
# Compiling a whole environment takes minutes, so its first boot saves the bytecode of what it imports.
# Without bytecode, every boot would take five times as long.
_NOT_FOR_A_VENV = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
# Prints a package's version, and then its folder unless it is a release that the version identifies.
_FIND_PACKAGE = """
import importlib.metadata, importlib.util, json, os, sys
name, sees_working_folder = sys.argv[1:]
if not sees_working_folder and sys.path[0] == "":
    del sys.path[0]
names = (name, name + "-cpu")
found = next((each for each in importlib.metadata.distributions() if each.name in names), None)
spec = importlib.util.find_spec(name.replace("-", "_"))
path = spec and spec.origin and os.path.abspath(spec.origin).removesuffix("/__init__.py")
is_release = (
    found and path and "dev" not in found.version
    and found.read_text("RECORD") and not found.read_text("direct_url.json")
    and os.path.samefile(found.locate_file(""), os.path.dirname(path))
)
print(json.dumps([found and found.version, None if is_release else path]))
"""
_PYTHON_SCRIPT = re.compile(rb"#!(/\S*/python[\d.]*)\s")


@dataclass(frozen=True)
class Environment(Installed):
    programs: str  # what goes first on PATH
    kind: str = field(default="host", kw_only=True)

    def command(self, launch: Launch, environ: Mapping[str, str]) -> Command:
        withheld = _NOT_FOR_A_VENV if self.kind == "venv" else ()
        inherited = {name: value for name, value in environ.items() if name not in withheld}
        path = os.pathsep.join([self.programs, environ.get("PATH", os.defpath)])
        argv = [shutil.which(launch.argv[0], path=path) or launch.argv[0], *launch.argv[1:]]
        env = {**launch.private_env, **inherited, **launch.env, "PATH": path, **_gpu_env(launch)}
        return Command(argv, env, _as_typed(launch, argv, env))


class StandIn(Installed):
    def command(self, launch: Launch, environ: Mapping[str, str]) -> Command:
        argv = [sys.executable, "-m", "sweep.rehearsal.server", *launch.argv]
        if launch.listens_at:
            argv += ["--host", launch.listens_at[0], "--port", str(launch.listens_at[1])]
        here = {"PYTHONPATH": str(PACKAGE.parent)}
        return Command(argv, {**environ, **launch.env, **here}, _as_typed(launch, launch.argv, {}))


def _gpu_env(launch: Launch) -> dict[str, str]:
    visible = "ROCR_VISIBLE_DEVICES" if has_amd_gpus() else "CUDA_VISIBLE_DEVICES"
    # NVML counts GPUs by their place on the bus; CUDA does only when told to.
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", visible: ",".join(launch.gpu_ids)}


def _as_typed(launch: Launch, argv: Sequence[str], actual_env: Mapping[str, str]) -> list[str]:
    """A lone server may take whichever GPUs its user likes, but a deployment's workers must not share any."""
    env = {name: actual_env.get(name, value) for name, value in launch.wiring_env.items()} | {**launch.env}
    if launch.wiring_env and launch.gpu_ids:
        env |= _gpu_env(launch)
    settings = [f"{name}={value}" for name, value in env.items()]
    return hide_argv(["env", *settings, *argv] if settings else argv)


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
        # With /usr/bin first, `numactl python3 ...` would get the system's Python in place of the user's.
        is_wrapper = not is_python and program != package and "/" not in program
        first_on_path = path if is_wrapper else str(folder)
        whole_path = os.pathsep.join([first_on_path, environ.get("PATH", os.defpath)])
        programs = [
            found,
            *filter(None, (shutil.which(word, path=whole_path) for word in server.program[1:])),
        ]
        version, code = _find_package(_python_of(programs), package, server, environ)
        runs_the_package = is_python and " ".join(arguments[:2]).startswith((module, "-m dynamo."))
        if version or code or not runs_the_package or server.runtime.source:
            unversioned = [code] if code else [] if version else programs
            return Environment(
                f"{package} {version or 'of unknown version'}",
                first_on_path,
                unversioned=() if server.runtime.source else tuple(unversioned),
            )
    remedy = "Add runtime=venv to have it installed in a cached environment, or install "
    remedy += f"the [{package}] extra." if package == server.engine else "it beside the runner."
    if server.role == "discovery":
        remedy = (
            "Put it on every node's PATH, or give an image for it in a recipe with `when: {role: discovery}`."
        )
    raise RuntimeUnavailable(f"{package} is not installed here.", remedy)


def _python_of(programs: Sequence[str]) -> str:
    """The Python that will import the engine. `programs` are those that a command names, wrappers first."""
    for program in programs:
        if Path(program).name.startswith("python"):
            return program
        with suppress(OSError), Path(program).open("rb") as file:
            if script := _PYTHON_SCRIPT.match(file.read(256)):
                return os.fsdecode(script[1])
    return shutil.which("python3", path=Path(programs[-1]).parent) or sys.executable


def _find_package(
    python: str, package: str, server: Server, environ: Mapping[str, str]
) -> tuple[str | None, str | None]:
    """Its version, and its folder if it can change under that version, as an editable install does."""
    sees_working_folder = "yes" if "-m" in server.program else ""
    argv = [python, "-c", _FIND_PACKAGE, package, sees_working_folder]
    answer = run_briefly(argv, {**environ, **server.env}) if Path(python).exists() else None
    if not answer or answer.returncode:
        return None, None
    version, folder = json.loads(answer.stdout.splitlines()[-1])
    return version, folder


def venv_folder(runtime: Runtime, environ: Mapping[str, str], architecture: str) -> Path:
    wanted = (runtime.requirements, runtime.bare_requirements, runtime.skip_packages)
    return cache_dir(environ) / "venvs" / digest(wanted, sys.version_info[:2], architecture)


def is_built(folder: Path) -> bool:
    return (folder / _INSTALLED).exists() and (folder / "bin/python").exists()


def stage_venv(runtime: Runtime, environ: Mapping[str, str]) -> Generator[str, None, Installed]:
    folder = venv_folder(runtime, environ, own_architecture())
    with build_lock(folder):
        if not is_built(folder):
            yield from _build(runtime, folder, environ)
    installed = folder / _INSTALLED
    pins = " ".join(word for word in hide_argv(runtime.requirements) if not word.startswith("-"))
    return Environment(f"{pins} ({digest(installed.read_text())[:8]})", str(folder / "bin"), kind="venv")


def _build(runtime: Runtime, folder: Path, environ: Mapping[str, str]) -> Generator[str, None, None]:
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


def packages_folder(runtime: Runtime, environ: Mapping[str, str], architecture: str) -> Path:
    return cache_dir(environ) / "packages" / digest(runtime.packages, sys.version_info[:2], architecture)


def lacks_packages(runtime: Runtime, environ: Mapping[str, str], architecture: str) -> bool:
    return bool(runtime.packages) and not packages_folder(runtime, environ, architecture).exists()


def download_packages(
    runtime: Runtime, environ: Mapping[str, str], architecture: str
) -> Generator[str, None, None]:
    if not lacks_packages(runtime, environ, architecture):
        return
    folder, names = packages_folder(runtime, environ, architecture), " ".join(hide_argv(runtime.packages))
    with build_lock(folder):
        if folder.exists():
            return
        yield f"Installing {names} into {folder}. This is done once."
        install = [find_uv_bin(), "pip", "install", "--no-deps", "--python", sys.executable]
        if architecture != own_architecture():
            install.append(f"--python-platform={architecture}-manylinux_2_35")
        with replacing(folder) as partial:
            install += [f"--target={partial}", *runtime.packages]
            silently(run_to_end(install, environ, f"Installing {names}"))


def with_packages(installed: Installed, runtime: Runtime, environ: Mapping[str, str]) -> Installed:
    """The packages must have been downloaded."""
    if not runtime.packages:
        return installed
    folder = packages_folder(runtime, environ, own_architecture())
    versions = " ".join(sorted(path.stem for path in folder.glob("*.dist-info")))
    return Overlay.on(installed, folder, versions)
