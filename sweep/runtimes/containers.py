"""Engines in images: which container tool runs them, and whether it could."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from sweep.model import Runtime
from sweep.runtimes.base import Unready, own_architecture
from sweep.runtimes.docker_store import DockerStore
from sweep.runtimes.enroot_store import EnrootStore
from sweep.runtimes.findings import Finding, Problem, Unchecked
from sweep.runtimes.image_store import ImageStore

TOOLS = ("enroot", "docker", "podman")


def store_of(runtime: Runtime, environ: Mapping[str, str], architecture: str) -> ImageStore:
    if not (tool := _find_tool(runtime, environ)):
        raise _no_tool(runtime)
    if tool == "enroot":
        return EnrootStore(tool, str(runtime.image), environ, architecture)
    if _is_file(runtime):
        raise Unready(f"{tool} cannot run the enroot image {runtime.image}.", "Use runtime=enroot.")
    return DockerStore(tool, str(runtime.image), environ, architecture)


def check_container(
    runtime: Runtime, environ: Mapping[str, str], architecture: str, pin: str | None
) -> Iterator[Finding]:
    for mount in runtime.mounts:
        if not Path(folder := mount.partition(":")[0]).exists():
            yield Problem(f"There is no {folder} to mount.", "Create it, or correct server.mounts.")
    if _find_tool(runtime, environ):
        yield from store_of(runtime, environ, architecture).check(pin)
        return
    if architecture == own_architecture():
        yield _no_tool(runtime).problem
    else:  # A login node need not have what the compute nodes have.
        yield Unchecked(f"{_no_tool(runtime).problem.what} So the image was not checked.")
    if _is_file(runtime):
        yield from EnrootStore("enroot", str(runtime.image), environ, architecture).check(pin)


def _is_file(runtime: Runtime) -> bool:
    return str(runtime.image).lower().endswith(".sqsh")


def _wanted_tools(runtime: Runtime) -> tuple[str, ...]:
    if runtime.kind != "container":
        return (runtime.kind,)
    return ("enroot",) if _is_file(runtime) else TOOLS


def _find_tool(runtime: Runtime, environ: Mapping[str, str]) -> str | None:
    return next(
        (tool for tool in _wanted_tools(runtime) if shutil.which(tool, path=environ.get("PATH"))), None
    )


def _no_tool(runtime: Runtime) -> Unready:
    tools = " or ".join(_wanted_tools(runtime))
    return Unready(
        f"The image {runtime.image} needs {tools}, which is not installed here.",
        "Put it on PATH, or use runtime=host or runtime=venv, which need no container.",
    )
