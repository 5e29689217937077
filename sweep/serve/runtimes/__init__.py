"""Where an engine comes from: the host, an environment built with uv, or a container."""

import hashlib
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from sweep.errors import Failure
from sweep.plan.values import Server
from sweep.serve.findings import Finding, Problem, Unchecked
from sweep.serve.runtimes.base import Installed
from sweep.serve.runtimes.containers import stage_container
from sweep.serve.runtimes.python import StandIn, stage_host, stage_venv


def stage_runtime(
    server: Server, environ: Mapping[str, str], pin: str | None = None
) -> Generator[str, None, Installed]:
    """Installs whatever is missing, and yields lines of progress meanwhile."""
    runtime = server.runtime
    if server.simulated:
        return StandIn("stand-in")
    if runtime.in_container:
        installed = yield from stage_container(runtime, environ)
    elif runtime.kind == "venv":
        installed = yield from stage_venv(runtime, environ)
    else:
        installed = stage_host(server, environ)
    if runtime.source:
        return replace(installed, build=f"{installed.build} + source {_fingerprint(Path(runtime.source))}")
    return installed


def download_runtime(
    server: Server, environ: Mapping[str, str], architecture: str | None, pin: str | None = None
) -> Generator[str, None, None]:
    """Fetches the runtime for nodes that share the cache folder."""
    yield from stage_runtime(server, environ, pin)


def check_runtime(
    server: Server, environ: Mapping[str, str], architecture: str | None = None, pin: str | None = None
) -> Iterator[Finding]:
    """Finds what would keep the runtime from starting. It downloads nothing."""
    if server.simulated:
        return
    if server.runtime.kind != "host":
        yield Unchecked(f"The runtime {server.runtime.kind} was not checked.")
    elif not runtime_at_hand(server, environ, pin):
        yield Problem(f"{server.engine} is not installed here.", "Add runtime=venv.")


def runtime_at_hand(server: Server, environ: Mapping[str, str], pin: str | None = None) -> Installed | None:
    """The runtime, if it can be started without a download."""
    try:
        return stage_host(server, environ) if server.runtime.kind == "host" else None
    except Failure:
        return None


def _fingerprint(checkout: Path) -> str:
    if not checkout.is_dir():
        raise Failure("setup_failed", f"The source checkout {checkout} is not a folder.")
    content = hashlib.sha256()
    for path in sorted(checkout.rglob("*")):
        name = path.relative_to(checkout)
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts):
            with path.open("rb") as file:
                content.update(bytes(name) + hashlib.file_digest(file, "sha256").digest())
    return content.hexdigest()[:12]
