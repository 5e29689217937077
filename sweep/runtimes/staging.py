"""Makes everything that a server needs ready on a node, before any GPU is taken."""

import hashlib
import os
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from sweep.core.errors import Failure
from sweep.core.paths import cache_dir
from sweep.core.status import Status
from sweep.core.tokenizer import Tokenizer
from sweep.engines import get_engine
from sweep.engines.base import Dialect, Role
from sweep.model import Server, digest
from sweep.plan.engine_files import engine_files, scripts_of
from sweep.runtimes import download_runtime, hub, stage_runtime
from sweep.runtimes.base import Installed
from sweep.runtimes.engine_parser import learn_dialect
from sweep.runtimes.needs import Pins, image_key, own_paths, repositories, source_key
from sweep.runtimes.source import files_in
from sweep.runtimes.weights import commit_of, mounts_for_links, own_folder

_CODE_SUFFIXES = (".py", ".so", ".json", ".cu", ".cuh", ".cpp", ".h")


@dataclass(frozen=True)
class Staged:
    installed: Installed
    tokenizer: Path | None = None  # None for the stand-in's toy one
    folders: tuple[str, ...] = ()  # what a container has to see, at the same paths
    mounts: tuple[str, ...] = ()  # and where links in those folders lead, as OUTSIDE:INSIDE
    env: Mapping[str, str] = field(default_factory=dict)  # tells the engine where its weights are
    compile_cache: str | None = None
    dialect: Dialect = field(default_factory=Dialect)
    revisions: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # digests of the files that can change, by path


def build_of(server: Server, staged: Mapping[Role, Staged]) -> str:
    """A deployment's `engine_build`: its engine's, and then any other that a role or the router has."""
    roles = (server.role, *(member.role for member in server.members if member.role != "discovery"))
    return " + ".join(dict.fromkeys(staged[role].installed.build for role in roles))


def stage(server: Server, environ: Mapping[str, str], pins: Pins) -> Generator[str | Pins, None, Staged]:
    """Yields lines of progress. It also yields its pins before it downloads weights, for the other nodes."""
    try:
        return (yield from _stage(server, environ, pins))
    except OSError as error:
        raise Failure(Status.SETUP_FAILED, str(error)) from None


def stage_tokenizer(name: str, environ: Mapping[str, str]) -> Generator[str, None, Path]:
    """Returns the folder of a tokenizer, for a server that someone else runs."""
    if name.startswith("/"):
        return own_folder(name)
    snapshot = hub.look_up(hub.Repository(name, tokenizer_only=True), hub.hub_cache(environ))
    yield from hub.download(snapshot)
    return snapshot.folder


def download_all(server: Server, environ: Mapping[str, str], pins: Pins) -> Iterator[Iterator[str]]:
    """A server's downloads, for other nodes. Each starts when its lines of progress are read."""

    def weights(repository: hub.Repository) -> Iterator[str]:
        snapshot = pins.snapshot_of(repository, environ)
        yield from hub.download(snapshot)
        yield f"{repository} is at revision {snapshot.commit} in {hub.hub_cache(environ)}."

    yield download_runtime(server, environ, server.cpu_architecture, pins.image_of(server))
    yield from map(weights, repositories(server))


def _stage(server: Server, environ: Mapping[str, str], pins: Pins) -> Generator[str | Pins, None, Staged]:
    image, source = image_key(server), source_key(server)
    installed = yield from stage_runtime(server, environ, pins.image_of(server), pins.sources.get(source))
    snapshots = [pins.snapshot_of(repository, environ) for repository in repositories(server)]
    revisions = {str(snapshot.repository): snapshot.commit for snapshot in snapshots}
    installed = replace(installed, checked_at=installed.checked_at or pins.checked_at.get(image))
    yield Pins(
        images={image: installed.pin} if installed.pin else {},
        revisions=revisions,
        sources={source: installed.snapshot} if installed.snapshot else {},
        checked_at={image: installed.checked_at} if installed.checked_at else {},
    )
    if server.simulated or server.role == "discovery":
        return Staged(installed)
    files = _changeable_files(server, installed)
    # The server's id covers the files that the planner could read, as they were then.
    planned = {file.path: file.digest for file in server.files}
    labelled = installed
    if unplanned := sorted(content for path, content in files.items() if planned.get(path) != content):
        labelled = replace(installed, build=f"{installed.build} + files {digest(unplanned)[:12]}")
    if not server.is_worker:
        return Staged(labelled, files=files)
    for snapshot in snapshots:
        yield from hub.download(snapshot)
    own = {name: own_folder(name) for name in own_paths(server)}
    downloaded = {snapshot.repository.name: snapshot.folder for snapshot in snapshots}
    tokenizer = (own | downloaded)[server.tokenizer]
    Tokenizer.from_folder(tokenizer)  # better to learn now that it does not load
    compile_cache = _compile_cache(installed, environ)
    folders, env = [*own.values(), compile_cache], {}
    if snapshots:
        view = hub.pinned_cache(snapshots, environ)
        folders += [hub.hub_cache(environ), view]
        env["HF_HUB_CACHE"] = str(view)
    return Staged(
        labelled,
        tokenizer,
        tuple(map(str, folders)),
        tuple(dict.fromkeys(mount for folder in own.values() for mount in mounts_for_links(folder))),
        env,
        str(compile_cache),
        learn_dialect(server, installed, environ),
        revisions | {name: commit for name, folder in own.items() if (commit := commit_of(folder))},
        files,
    )


def require_unchanged(server: Server, staged: Staged) -> None:
    """A server that booted from an edited file would be measured under the old file's label."""
    now = _changeable_files(server, staged.installed) if staged.files else {}
    for path, content in staged.files.items():
        if now.get(path) != content:
            message = f"{path} has changed during the run. Run the same command again to measure it as it is."
            raise Failure(Status.SETUP_FAILED, message)


def _changeable_files(server: Server, installed: Installed) -> dict[str, str]:
    """Digests of what the server reads from this node, and that no version or snapshot identifies."""
    named = engine_files(get_engine(str(server.engine)), server.flags, server.runtime)
    code = [*map(Path, installed.unversioned), *scripts_of(server)]
    return {file.path: file.digest for file in named} | {str(path): _code_digest(path) for path in code}


def _code_digest(path: Path) -> str:
    """Of a program, or of the code in a package. An engine may write other files there as it runs."""
    contents = {}
    for file in files_in(path):
        if file == path or file.suffix in _CODE_SUFFIXES:
            with file.open("rb") as opened:
                contents[str(file.relative_to(path))] = hashlib.file_digest(opened, "sha256").hexdigest()
    return digest(contents)


def _compile_cache(installed: Installed, environ: Mapping[str, str]) -> Path:
    """One for each build and node. Engines lock these files, which a shared file system does badly."""
    folder = cache_dir(environ) / "compiled" / os.uname().nodename / digest(installed.build)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
