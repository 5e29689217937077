"""Where an engine comes from: the host, an environment built with uv, or a container.

A pin is what makes another node, or a resumed run, use the same image: usually its digest. An
architecture is what `uname -m` prints on the nodes, and None stands for this machine's.
"""

import hashlib
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from sweep.errors import Failure
from sweep.plan.values import Runtime, Server
from sweep.redact import hide_argv
from sweep.serve.findings import Download, Finding, Unchecked
from sweep.serve.runtimes.base import Installed, Unready, own_architecture, silently
from sweep.serve.runtimes.containers import check_container, store_of
from sweep.serve.runtimes.packages import download_packages, lacks_packages, packages_folder, with_packages
from sweep.serve.runtimes.python import StandIn, is_built, stage_host, stage_venv, venv_folder


def stage_runtime(
    server: Server, environ: Mapping[str, str], pin: str | None = None
) -> Generator[str, None, Installed]:
    """Installs whatever is missing, and yields lines of progress meanwhile."""
    runtime = server.runtime
    if server.simulated:
        return StandIn(build="stand-in", kind="stand-in")
    _require_source(runtime)
    if runtime.in_container:
        store = store_of(runtime, environ, own_architecture())
        image = yield from store.obtain(pin)
        installed = yield from store.install(image)
    elif runtime.kind == "venv":
        installed = yield from stage_venv(runtime, environ)
    else:
        installed = stage_host(server, environ)
    yield from download_packages(runtime, environ, own_architecture())
    return _with_additions(installed, runtime, environ)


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
        image = yield from store.obtain(pin)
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
        _require_source(runtime)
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
        _require_source(runtime)
        store = store_of(runtime, environ, own_architecture())
        image = store.at_hand(pin)
        return _with_additions(silently(store.install(image)), runtime, environ) if image else None
    except Failure:
        return None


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


def _require_source(runtime: Runtime) -> None:
    if runtime.source and not Path(runtime.source).is_dir():
        raise Unready(f"The source checkout {runtime.source} is not a folder.", "Correct server.source.")


def _with_additions(installed: Installed, runtime: Runtime, environ: Mapping[str, str]) -> Installed:
    installed = with_packages(installed, runtime, environ)
    if not runtime.source:
        return installed
    return replace(installed, build=f"{installed.build} + source {_fingerprint(Path(runtime.source))}")


def _fingerprint(checkout: Path) -> str:
    content = hashlib.sha256()
    for path in sorted(checkout.rglob("*")):
        name = path.relative_to(checkout)
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts):
            with path.open("rb") as file:
                content.update(bytes(name) + hashlib.file_digest(file, "sha256").digest())
    return content.hexdigest()[:12]
