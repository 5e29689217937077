"""Where an engine comes from: the host, an environment built with uv, or a container.

A pin is what makes another node, or a resumed run, use the same image: usually its digest. An
architecture is what `uname -m` prints on the nodes, and None stands for this machine's.
"""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace

from sweep.core.errors import Failure
from sweep.core.redact import hide_argv
from sweep.model import Runtime, Server
from sweep.runtimes.base import Installed, Unready, own_architecture, silently
from sweep.runtimes.containers import check_container, store_of
from sweep.runtimes.findings import Download, Finding, Unchecked
from sweep.runtimes.packages import download_packages, lacks_packages, packages_folder, with_packages
from sweep.runtimes.python import StandIn, is_built, stage_host, stage_venv, venv_folder
from sweep.runtimes.source import find_package, with_source


def stage_runtime(
    server: Server, environ: Mapping[str, str], pin: str | None = None, snapshot: str | None = None
) -> Generator[str, None, Installed]:
    """Installs whatever is missing, and yields lines of progress meanwhile."""
    runtime = server.runtime
    if server.simulated:
        return StandIn(build="stand-in", kind="stand-in")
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
    if server.simulated:
        return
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
        if runtime.source:
            find_package(server)
    except Unready as error:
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
    except Unready as error:
        yield error.problem


def runtime_at_hand(server: Server, environ: Mapping[str, str], pin: str | None = None) -> Installed | None:
    """The runtime, if it can be started without a download. An image in the cache folder is unpacked."""
    runtime = server.runtime
    if lacks_packages(runtime, environ, own_architecture()):
        return None
    try:
        if not runtime.in_container:
            is_here = runtime.kind == "host" or is_built(venv_folder(runtime, environ, own_architecture()))
            return silently(stage_runtime(server, environ)) if is_here else None
        store = store_of(runtime, environ, own_architecture())
        image = store.at_hand(pin)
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
