"""Runs an engine from a snapshot of a commit, or of its checkout, which may then change during a run.

A snapshot is a folder in the cache that is named by its content and never changes. Its files are hard links
into a store that all snapshots share, so each further one takes only the room of what was edited.
"""

import hashlib
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sweep.core.errors import Failure, Status
from sweep.core.files import cache_dir, replacing
from sweep.core.words import counted
from sweep.model import Server, digest
from sweep.plan.repository import IMPORT_ROOTS
from sweep.runtimes.base import Installed, Overlay, RuntimeUnavailable, build_lock, run_python

_File = tuple[str, bytes, int]  # its path, its content and its mode

# Names a file, which the snapshot's package creates as it is imported.
IMPORT_MARK = "SWEEP_IMPORT_MARK"
_LEAVE_THE_MARK = f"""

if {IMPORT_MARK!r} in __import__("os").environ:  # added by inference-sweep, to prove that this copy runs
    open(__import__("os").environ[{IMPORT_MARK!r}], "w").close()
"""
_LIST_COMPILED = """
import importlib.util
spec = importlib.util.find_spec(question)
package = spec and spec.submodule_search_locations and pathlib.Path(spec.submodule_search_locations[0])
files = package.rglob("*.so") if package else ()
answer = {str(file.relative_to(package.parent)): str(file) for file in files}
"""
# It imports neither the engine nor torch, which would take many seconds.
_DESCRIBE_ENGINE = """
import importlib.metadata, importlib.util, os, re
def folder_of(name):
    spec = importlib.util.find_spec(name)
    return spec and spec.origin and pathlib.Path(spec.origin).parent
def text_of(folder, name):
    return (folder / name).read_text() if folder and (folder / name).exists() else ""
package, packages = folder_of(question), {}
for each in importlib.metadata.distributions():
    packages.setdefault(re.sub(r"[-_.]+", "-", each.metadata["Name"] or "").lower(), each.version)
folders = [package, *package.parent.glob(question + "*.libs")] if package else []
files = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
answer = package and {
    "folder": str(package.parent),
    "files": [str(file.relative_to(package.parent)) for file in files if file.suffix != ".pyc"],
    "packages": packages,
    "architecture": os.uname().machine,
    "version_file": text_of(package, "_version.py"),
    "torch_file": text_of(folder_of("torch"), "version.py"),
}
"""


@dataclass(frozen=True)
class InstalledEngine:
    """The engine in a runtime, over which a commit is laid."""

    version: str
    commit: str | None  # the start of its hash, if its build recorded that
    device: str  # cuda, rocm or cpu
    variant: str | None  # as wheels are named, such as cu130 or cpu
    architecture: str
    packages: Mapping[str, str]  # the version of everything that is installed beside it
    folder: str  # the one that holds its package, as the runtime sees it
    files: tuple[str, ...]  # from that folder


@dataclass(frozen=True)
class Parcel:
    """What the driver gives a node to run a commit. Its paths are within the cache folder."""

    archive: str  # the commit's package
    kernels: str  # says what its compiled files come from
    wheel: str | None  # they come from this, or else from the installed engine
    built: tuple[str, ...]  # the files there that a build made, such as compiled ones and `_version.py`


def find_package(server: Server) -> Path:
    """The folder of the engine's package in its checkout. A router's checkout may hold the router's."""
    checkout, router = Path(str(server.runtime.source)), server.routed_by
    if not checkout.is_dir():
        raise RuntimeUnavailable(f"The source checkout {checkout} is not a folder.", "Correct server.source.")
    names = [str(server.engine)]
    if router and not server.is_worker:
        names.append(router.name.replace("-", "_"))
    for package in (checkout / root / name for name in names for root in IMPORT_ROOTS):
        if (package / "__init__.py").is_file():
            return package
    raise RuntimeUnavailable(
        f"The source checkout {checkout} has no package {names[0]}, at its root or in python/.",
        f"Set server.source to the root of a checkout of {names[0]}.",
    )


def with_source(
    installed: Installed, server: Server, environ: Mapping[str, str], pin: str | None
) -> Generator[str, None, Installed]:
    """`pin` names the snapshot that the run has taken already, on this node or on another."""
    package, store = find_package(server), cache_dir(environ) / "sources"
    snapshot = store / pin if pin and (store / pin).exists() else take_snapshot(package, store)
    if pin and snapshot.name != pin:
        raise RuntimeUnavailable(
            f"The source checkout {server.runtime.source} is not the same here as when the run began.",
            "Give every node the same checkout, or a cache folder that they share.",
        )
    if not pin:
        yield f"{package} runs from its snapshot in {snapshot}."
    folder = snapshot
    # Without them, SGLang would fall back to slower Python code and not say so.
    compiled = run_python(_LIST_COMPILED, package.name, server, installed, environ)
    if borrowed := {name: file for name, file in compiled.items() if not (snapshot / name).exists()}:
        folder = _with_links(snapshot, borrowed)
        if not pin:
            files = counted(len(borrowed), "compiled file")
            yield f"It lacks {files}, so it gets those of {installed.build}."
    return Overlay.on(installed, folder, f"source {snapshot.name}", snapshot=snapshot.name)


def find_engine(server: Server, installed: Installed, environ: Mapping[str, str]) -> InstalledEngine:
    name = str(server.engine)
    if not (found := run_python(_DESCRIBE_ENGINE, name, server, installed, environ)):
        raise RuntimeUnavailable(
            f"A commit is laid over an installed {name}, and {installed.build} has none.",
            "Use an image or requirements that hold it.",
        )
    version = found["packages"].get(name, "of unknown version")
    commit = re.search(r"\bg([0-9a-f]{7,40})\b", f"{version} {found['version_file']}")
    cuda = re.search(r"^cuda\b.*'(\d+)\.(\d+)", found["torch_file"], re.MULTILINE)
    if re.search(r"^hip\b.*'\d", found["torch_file"], re.MULTILINE):
        device, variant = "rocm", None
    elif cuda and "cpu" not in version:
        device, variant = "cuda", f"cu{cuda[1]}{cuda[2]}"
    else:
        device, variant = "cpu", "cpu"
    return InstalledEngine(
        version=version,
        commit=commit[1] if commit else None,
        device=device,
        variant=variant,
        architecture=found["architecture"],
        packages=found["packages"],
        folder=found["folder"],
        files=tuple(sorted(found["files"])),
    )


def lacks(name: str, environ: Mapping[str, str]) -> bool:
    return not (cache_dir(environ) / name).exists()


def receive(
    name: str, transfer: str, offset: int, piece: bytes, size: int, environ: Mapping[str, str]
) -> None:
    """Writes one piece of a file from the driver. The file gets its name once it is whole."""
    file = cache_dir(environ) / name
    partial = file.with_name(f".{transfer}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("r+b" if offset else "wb") as written:
            written.seek(offset)
            written.write(piece)
        if offset + len(piece) == size:
            partial.replace(file)
    except OSError as error:
        raise Failure(Status.SETUP_FAILED, f"Cannot write {file}: {error.strerror}.") from None


def with_commit(
    installed: Installed, server: Server, engine: InstalledEngine, parcel: Parcel, environ: Mapping[str, str]
) -> Installed:
    """Lays the commit's package over the runtime, with those files of a build that the commit lacks."""
    cache, commit = cache_dir(environ), server.runtime.commit
    assert commit
    store, label = cache / "sources", f"commit {commit.hash[:12]}"
    snapshot = store / Path(parcel.archive).name.removesuffix(".tar.gz")
    if not snapshot.exists():
        _write_snapshot(
            snapshot, _stored(_archived(cache / parcel.archive), str(server.engine), store), store
        )
    origin = engine.folder
    if parcel.wheel:
        unpacked = store / Path(parcel.wheel).stem
        if not unpacked.exists():
            _write_snapshot(unpacked, _stored(_unzipped(cache / parcel.wheel), "", store), store)
        origin, label = str(unpacked), f"{label} on {parcel.kernels}"
    links = {name: f"{origin}/{name}" for name in parcel.built if not (snapshot / name).exists()}
    folder = _with_links(snapshot, links, makes_folders=True)
    overlay = Overlay.on(installed, folder, label, snapshot=snapshot.name)
    return replace(overlay, withholds_secrets=True, mounted=(origin,) if parcel.wheel else ())


def _archived(archive: Path) -> Iterator[_File]:
    """A link is followed within the archive. One that leads out of it is left out."""
    with tarfile.open(archive) as opened:
        for member in opened:
            with suppress(KeyError, RecursionError):
                if content := opened.extractfile(member):
                    yield member.name, content.read(), member.mode


def _unzipped(wheel: Path) -> Iterator[_File]:
    with zipfile.ZipFile(wheel) as opened:
        for member in opened.infolist():
            if not member.is_dir():
                yield member.filename, opened.read(member), member.external_attr >> 16


def take_snapshot(package: Path, store: Path) -> Path:
    """Copies a package, and whatever else can be imported from the folder that holds it."""
    files = (
        (str(file.relative_to(package.parent)), file.read_bytes(), file.stat().st_mode)
        for entry in package.parent.iterdir()
        if entry.suffix in (".py", ".so", ".egg-info", ".dist-info") or (entry / "__init__.py").exists()
        for file in files_in(entry)
    )
    stored = _stored(files, package.name, store)
    snapshot = store / digest(stored)[:12]
    _write_snapshot(snapshot, stored, store)
    return snapshot


def _stored(files: Iterable[_File], package: str, store: Path) -> dict[str, str]:
    """Each file's name in the store, by its path. `package` is made to leave the mark."""
    (store / "files").mkdir(parents=True, exist_ok=True)
    stored = {}
    for path, content, mode in files:
        if path.startswith("/") or ".." in path.split("/"):
            raise Failure(Status.SETUP_FAILED, f"The engine's file {path} would lie outside its folder.")
        mark = _LEAVE_THE_MARK if path == f"{package}/__init__.py" else ""
        stored[path] = _store(content + mark.encode(), mode, store)
    return stored


def _write_snapshot(snapshot: Path, stored: Mapping[str, str], store: Path) -> None:
    with build_lock(snapshot):
        if not snapshot.exists():
            with replacing(snapshot) as folder:
                for name, content in stored.items():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).hardlink_to(store / "files" / content)


def files_in(path: Path) -> Iterator[Path]:
    """A file itself, or the files under a folder, without hidden ones and bytecode."""
    if path.is_file():
        yield path
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__pycache__"))]
        yield from filter(Path.is_file, (Path(folder, name) for name in names if not name.startswith(".")))


def _store(content: bytes, mode: int, store: Path) -> str:
    """Returns its name in the store."""
    mode = 0o555 if mode & 0o100 else 0o444
    stored = store / "files" / f"{hashlib.sha256(content).hexdigest()}-{mode:o}"
    if not stored.exists():
        with tempfile.NamedTemporaryFile(dir=stored.parent) as copy, suppress(FileExistsError):
            copy.write(content)
            copy.flush()
            Path(copy.name).chmod(mode)
            stored.hardlink_to(copy.name)
    return stored.name


def _with_links(snapshot: Path, links: Mapping[str, str], makes_folders: bool = False) -> Path:
    """A copy of the snapshot with links to the runtime's own files, which may be inside a container."""
    linked = snapshot.with_name(f"{snapshot.name}-{digest(links)[:8]}")
    with build_lock(linked):
        if not linked.exists():
            with replacing(linked) as folder:
                shutil.copytree(snapshot, folder, copy_function=os.link)
                for name, target in links.items():
                    if makes_folders:  # a build makes whole packages, such as vLLM's third-party kernels
                        (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    if (folder / name).parent.exists():
                        (folder / name).symlink_to(target)
    return linked
