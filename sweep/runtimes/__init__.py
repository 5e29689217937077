"""Where an engine comes from: the host, an environment built with uv, or a container.

A pin is what makes another node, or a resumed run, use the same image: usually its digest. An
architecture is what `uname -m` prints on the nodes, and None stands for this machine's.
"""

import re
import shutil
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from sweep.core.errors import Failure
from sweep.core.redact import hide_argv
from sweep.model import Runtime, Server
from sweep.runtimes.base import (
    Caution,
    Download,
    Finding,
    Installed,
    Problem,
    RuntimeUnavailable,
    Unchecked,
    last_lines,
    own_architecture,
    run_briefly,
    silently,
)
from sweep.runtimes.docker import DockerStore
from sweep.runtimes.enroot import EnrootStore
from sweep.runtimes.image_store import ImageStore, Tool
from sweep.runtimes.python import (
    download_packages,
    is_built,
    lacks_packages,
    packages_folder,
    stage_host,
    stage_venv,
    venv_folder,
    with_packages,
)
from sweep.runtimes.registry import ImageName, expiry_warning
from sweep.runtimes.source import find_package, with_source

# In order of preference, each with the oldest version that is supported.
TOOLS = {"enroot": (3, 4), "docker": (20, 10), "podman": (4, 3)}
_IMAGE_NAME = re.compile(r"[^/\s]+(/[a-z0-9][a-z0-9._-]*)+(:\w[\w.-]*|@\w+:[0-9a-f]+)")


def stage_runtime(
    server: Server, environ: Mapping[str, str], pin: str | None = None, snapshot: str | None = None
) -> Generator[str, None, Installed]:
    """Installs whatever is missing, and yields lines of progress meanwhile. A commit is laid on later."""
    runtime = server.runtime
    if runtime.source:
        find_package(server)  # before any download
    if runtime.in_container:
        store = store_of(runtime, environ, own_architecture())
        image = yield from store.obtain(pin)
        installed = replace((yield from store.install(image)), checked_at=image.current_at)
    elif runtime.kind == "venv":
        installed = yield from stage_venv(runtime, environ)
    else:
        installed = stage_host(server, environ)
    yield from download_packages(runtime, environ, own_architecture())
    return (yield from _with_additions(installed, server, environ, snapshot))


def download_runtime(
    server: Server, environ: Mapping[str, str], architecture: str | None, pin: str | None = None
) -> Generator[str, None, None]:
    """Fetches the runtime into the cache folder, for nodes that share nothing else with this machine."""
    runtime, architecture = server.runtime, architecture or own_architecture()
    yield from download_packages(runtime, environ, architecture)
    if runtime.kind == "host":
        return
    if runtime.in_container:
        store = store_of(runtime, environ, architecture)
        image = yield from store.obtain_for_later(pin)
        yield from store.share(image)
    elif architecture == own_architecture():
        yield from stage_venv(runtime, environ)
    elif not is_built(venv_folder(runtime, environ, architecture)):
        yield _foreign_venv(architecture)


def check_runtime(
    server: Server, environ: Mapping[str, str], architecture: str | None = None, pin: str | None = None
) -> Iterator[Finding]:
    """Finds what would keep the runtime from starting. It downloads nothing."""
    runtime, architecture = server.runtime, architecture or own_architecture()
    try:
        if runtime.source and not runtime.commit:
            find_package(server)
    except RuntimeUnavailable as error:
        yield error.problem
    if lacks_packages(runtime, environ, architecture):
        folder = packages_folder(runtime, environ, architecture).parent
        yield Download(" ".join(hide_argv(runtime.packages)), str(folder))
    try:
        if runtime.in_container:
            yield from check_container(runtime, environ, architecture, pin)
        elif runtime.kind == "venv":
            yield from _check_venv(runtime, environ, architecture)
        elif architecture == own_architecture():
            stage_host(server, environ)
        else:
            yield Unchecked(f"Only the {architecture} nodes can tell whether they have {server.engine}.")
    except RuntimeUnavailable as error:
        yield error.problem


def cached_runtime(server: Server, environ: Mapping[str, str], pin: str | None = None) -> Installed | None:
    """The runtime, if it can be started without a download. An image in the cache folder is unpacked."""
    runtime = server.runtime
    if lacks_packages(runtime, environ, own_architecture()):
        return None
    try:
        if not runtime.in_container:
            is_here = runtime.kind == "host" or is_built(venv_folder(runtime, environ, own_architecture()))
            return silently(stage_runtime(server, environ)) if is_here else None
        store = store_of(runtime, environ, own_architecture())
        image = store.cached(pin)
        return silently(_with_additions(silently(store.install(image)), server, environ)) if image else None
    except Failure:
        return None


def _with_additions(
    installed: Installed, server: Server, environ: Mapping[str, str], snapshot: str | None = None
) -> Generator[str, None, Installed]:
    installed = with_packages(installed, server.runtime, environ)
    if server.runtime.source:
        installed = yield from with_source(installed, server, environ, snapshot)
    return installed


def _check_venv(runtime: Runtime, environ: Mapping[str, str], architecture: str) -> Iterator[Finding]:
    folder = venv_folder(runtime, environ, architecture)
    if is_built(folder):
        return
    if architecture == own_architecture():
        yield Download(" ".join(hide_argv(runtime.requirements)), str(folder.parent))
    else:
        yield Unchecked(_foreign_venv(architecture))


def _foreign_venv(architecture: str) -> str:
    return (
        f"An environment for {architecture} cannot be built on this {own_architecture()} machine. "
        "The nodes will build it, and they need a route to a package index for that."
    )


def store_of(runtime: Runtime, environ: Mapping[str, str], architecture: str) -> ImageStore:
    name = _find_tool(runtime, environ)
    if not name:
        raise _no_tool(runtime)
    if name != "enroot" and _is_file(runtime):
        raise RuntimeUnavailable(
            f"{name} cannot run the enroot image {runtime.image}.", "Use runtime=enroot."
        )
    if not (_is_file(runtime) or _IMAGE_NAME.fullmatch(ImageName.parse(str(runtime.image)).for_docker())):
        raise RuntimeUnavailable(f"'{runtime.image}' is not an image's name.", "Correct server.image.")
    store = EnrootStore if name == "enroot" else DockerStore
    return store(_supported_tool(name, environ), str(runtime.image), environ, architecture)


def _supported_tool(name: str, environ: Mapping[str, str]) -> Tool:
    """`version` also fails if Docker's daemon or Podman's store cannot be reached."""
    answer = run_briefly([name, "version"], environ)
    printed = re.search(r"(\d+)\.(\d+)", answer.stdout)
    if answer.returncode or not printed:
        raise RuntimeUnavailable(
            f"{name} does not work here ({last_lines(answer.stderr).rstrip('.')}).",
            f"Check that `{name} version` works for this user.",
        )
    version = tuple(map(int, printed.groups()))
    major, minor = TOOLS["podman" if "Podman" in answer.stdout else name]  # it may be installed as `docker`
    if version < (major, minor):
        raise RuntimeUnavailable(
            f"{name} {printed[0]} is too old.",
            f"Install version {major}.{minor} or later, or use another runtime.",
        )
    return Tool(name, version)


def check_container(
    runtime: Runtime, environ: Mapping[str, str], architecture: str, pin: str | None
) -> Iterator[Finding]:
    if not _is_file(runtime) and (warning := expiry_warning(str(runtime.image))):
        yield Caution(warning)
    for mount in runtime.mounts:
        folder = mount.partition(":")[0]
        if not Path(folder).exists():
            yield Problem(f"There is no {folder} to mount.", "Create it, or correct server.mounts.")
    if _find_tool(runtime, environ):
        yield from store_of(runtime, environ, architecture).check(pin)
        return
    if architecture == own_architecture():
        yield _no_tool(runtime).problem
    else:  # A login node need not have what the compute nodes have.
        yield Unchecked(f"{_no_tool(runtime).problem.what} So the image was not checked.")
    if _is_file(runtime):
        yield from EnrootStore(Tool("enroot"), str(runtime.image), environ, architecture).check(pin)


def _is_file(runtime: Runtime) -> bool:
    return str(runtime.image).lower().endswith(".sqsh")


def _wanted_tools(runtime: Runtime) -> tuple[str, ...]:
    if runtime.kind != "container":
        return (runtime.kind,)
    return ("enroot",) if _is_file(runtime) else tuple(TOOLS)


def _find_tool(runtime: Runtime, environ: Mapping[str, str]) -> str | None:
    return next(
        (tool for tool in _wanted_tools(runtime) if shutil.which(tool, path=environ.get("PATH"))), None
    )


def _no_tool(runtime: Runtime) -> RuntimeUnavailable:
    tools = " or ".join(_wanted_tools(runtime))
    return RuntimeUnavailable(
        f"The image {runtime.image} needs {tools}, which is not installed here.",
        "Put it on PATH, or use runtime=host or runtime=venv, which need no container.",
    )
