"""Makes all that a server needs ready on a node, in the versions that its run uses everywhere."""

import hashlib
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from sweep.core.errors import Failure, Status
from sweep.core.files import cache_dir
from sweep.core.tokenizer import Tokenizer
from sweep.engines import get_engine
from sweep.engines.base import Dialect, Role
from sweep.model import Commit, Server, digest
from sweep.plan.engine_files import engine_files, scripts_of
from sweep.plan.repository import checked_out
from sweep.runtimes import download_runtime, stage_runtime, weights
from sweep.runtimes.base import Installed
from sweep.runtimes.engine_parser import learn_dialect
from sweep.runtimes.python import StandIn
from sweep.runtimes.source import InstalledEngine, Parcel, files_in, with_commit

ImageKey = tuple[str, str | None]  # an image's name, and the CPU architecture that it is for
SourceKey = tuple[str, str | None, str | None]  # a checkout's path, its engine, and the CPU architecture
_CODE_SUFFIXES = (".py", ".so", ".json", ".cu", ".cuh", ".cpp", ".h")


@dataclass(frozen=True)
class Pins:
    """What each moving name stands for in one run. The first node to look a name up decides."""

    images: Mapping[ImageKey, str] = field(default_factory=dict)  # -> digest
    revisions: Mapping[str, str] = field(default_factory=dict)  # repository -> commit
    sources: Mapping[SourceKey, str] = field(default_factory=dict)  # -> snapshot
    checkouts: Mapping[SourceKey, Commit] = field(default_factory=dict)  # what each snapshot was taken of
    checked_at: Mapping[ImageKey, float] = field(default_factory=dict)  # when each tag was looked up

    def __or__(self, newer: "Pins") -> "Pins":
        return Pins(**{name: {**ours, **getattr(newer, name)} for name, ours in vars(self).items()})

    def image_of(self, server: Server) -> str | None:
        return self.images.get(image_key(server))

    def snapshot_of(self, repository: weights.Repository, environ: Mapping[str, str]) -> weights.Snapshot:
        """Asks the hub about the pinned commit or, if there is none yet, about the recipe's revision."""
        return weights.look_up(repository, weights.hub_cache(environ), self.revisions.get(str(repository)))


def image_key(server: Server) -> ImageKey:
    return str(server.runtime.image), server.cpu_architecture


def source_key(server: Server) -> SourceKey:
    return str(server.runtime.source), server.engine, server.cpu_architecture


def staging_key(server: Server) -> str:
    if server.simulated:
        return "stand-in"
    file_flags = get_engine(server.engine).file_flags if server.engine else ()
    files = [*map(server.flags.get, file_flags), server.env.get("PYTHONPATH")]
    needs = (server.runtime.content, server.engine, server.program, server.checkpoints, server.revision)
    return digest(needs, files, server.tokenizer, server.cpu_architecture)


def distinct_needs(servers: Iterable[Server]) -> dict[str, Server]:
    """One worker, router or discovery service for each staging key that these deployments have."""
    return {staging_key(member): member for server in servers for member in server.members}


def repositories(server: Server) -> list[weights.Repository]:
    """The checkpoint, draft model and tokenizer that come from the Hugging Face hub."""
    return [
        weights.Repository(
            name,
            server.revision if name in server.checkpoints[:1] else None,
            tokenizer_only=name not in server.checkpoints,
            token=server.env.get("HF_TOKEN"),
        )
        for name in _names(server)
        if not name.startswith("/")
    ]


def own_paths(server: Server) -> list[str]:
    """The checkpoint, draft model and tokenizer that the user keeps on the nodes."""
    return [name for name in _names(server) if name.startswith("/")]


def _names(server: Server) -> list[str]:
    return list(filter(None, dict.fromkeys([*server.checkpoints, server.tokenizer])))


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
    commit: Commit | None = None  # that of a checkout, as its snapshot was taken
    kernels: str | None = None  # what the compiled files of a ref's commit come from

    def columns(self) -> dict[str, object]:
        """What staging found out about the engine's code."""
        kernels = {"engine_kernels": self.kernels} if self.kernels else {}
        return {**(self.commit.columns() if self.commit else {}), **kernels}


def build_of(server: Server, staged: Mapping[Role, Staged]) -> str:
    """A deployment's `engine_build`: its engine's, and then any other that a role or the router has."""
    roles = (server.role, *(member.role for member in server.members if member.role != "discovery"))
    return " + ".join(dict.fromkeys(staged[role].installed.build for role in roles))


def stage(server: Server, environ: Mapping[str, str], pins: Pins) -> Generator[str | Pins, None, Staged]:
    """Yields lines of progress. It also yields its pins before it downloads weights, for the other nodes."""
    if server.simulated:
        return Staged(StandIn(build="stand-in", kind="stand-in"))
    try:
        return (yield from _stage(server, environ, pins))
    except OSError as error:
        raise Failure(Status.SETUP_FAILED, str(error)) from None


def stage_commit(
    server: Server, base: Staged, engine: InstalledEngine, parcel: Parcel, environ: Mapping[str, str]
) -> Staged:
    """Lays the server's commit over `base`, which is what it would have without one."""
    try:
        installed = with_commit(base.installed, server, engine, parcel, environ)
        staged = replace(base, installed=installed, kernels=parcel.kernels)
        if not server.is_worker:
            return staged
        compile_cache = str(_compile_cache(installed, environ))
    except OSError as error:
        raise Failure(Status.SETUP_FAILED, str(error)) from None
    folders = tuple(compile_cache if folder == base.compile_cache else folder for folder in base.folders)
    dialect = learn_dialect(server, installed, environ)
    return replace(staged, folders=folders, compile_cache=compile_cache, dialect=dialect)


def stage_tokenizer(name: str, environ: Mapping[str, str]) -> Generator[str, None, Path]:
    """Returns the folder of a tokenizer, for a server that someone else runs."""
    if name.startswith("/"):
        return weights.own_folder(name)
    snapshot = weights.look_up(weights.Repository(name, tokenizer_only=True), weights.hub_cache(environ))
    yield from weights.download(snapshot)
    return snapshot.folder


def download_all(server: Server, environ: Mapping[str, str], pins: Pins) -> Iterator[Iterator[str]]:
    """A server's downloads, for other nodes. Each starts when its lines of progress are read."""

    def checkpoint(repository: weights.Repository) -> Iterator[str]:
        snapshot = pins.snapshot_of(repository, environ)
        yield from weights.download(snapshot)
        yield f"{repository} is at revision {snapshot.commit} in {weights.hub_cache(environ)}."

    if not server.simulated:
        yield download_runtime(server, environ, server.cpu_architecture, pins.image_of(server))
        yield from map(checkpoint, repositories(server))


def _stage(server: Server, environ: Mapping[str, str], pins: Pins) -> Generator[str | Pins, None, Staged]:
    image, source = image_key(server), source_key(server)
    installed = yield from stage_runtime(server, environ, pins.image_of(server), pins.sources.get(source))
    checkout = pins.checkouts.get(source)
    if installed.snapshot and source not in pins.sources:
        checkout = checked_out(Path(str(server.runtime.source)))
    snapshots = [pins.snapshot_of(repository, environ) for repository in repositories(server)]
    revisions = {str(snapshot.repository): snapshot.commit for snapshot in snapshots}
    installed = replace(installed, checked_at=installed.checked_at or pins.checked_at.get(image))
    yield Pins(
        images={image: installed.pin} if installed.pin else {},
        revisions=revisions,
        sources={source: installed.snapshot} if installed.snapshot else {},
        checkouts={source: checkout} if checkout else {},
        checked_at={image: installed.checked_at} if installed.checked_at else {},
    )
    if server.role == "discovery":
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
        yield from weights.download(snapshot)
    own = {name: weights.own_folder(name) for name in own_paths(server)}
    downloaded = {snapshot.repository.name: snapshot.folder for snapshot in snapshots}
    tokenizer = (own | downloaded)[server.tokenizer]
    Tokenizer.from_folder(tokenizer)  # better to learn now that it does not load
    compile_cache = _compile_cache(installed, environ)
    folders, env = [*own.values(), compile_cache], {}
    if snapshots:
        view = weights.pinned_cache(snapshots, environ)
        folders += [weights.hub_cache(environ), view]
        env["HF_HUB_CACHE"] = str(view)
    return Staged(
        labelled,
        tokenizer,
        tuple(map(str, folders)),
        tuple(dict.fromkeys(mount for folder in own.values() for mount in weights.mounts_for_links(folder))),
        env,
        str(compile_cache),
        learn_dialect(server, installed, environ),
        revisions | {name: commit for name, folder in own.items() if (commit := weights.commit_of(folder))},
        files,
        checkout,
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
    node = environ.get("SWEEP_NODE_NAME") or os.uname().nodename  # a pod's host name is new in every job
    folder = cache_dir(environ) / "compiled" / node / digest(installed.build)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
