"""Runs an engine from a snapshot of its checkout, so that the checkout may change during a run.

A snapshot is a folder in the cache that is named by its content and never changes. Its files are hard links
into a store that all snapshots share, so each further one takes only the room of what was edited.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from sweep.core.files import cache_dir, replacing
from sweep.core.words import counted
from sweep.model import Server, digest
from sweep.runtimes.base import Installed, Overlay, RuntimeUnavailable, build_lock, run_python

# Names a file, which the snapshot's package creates as it is imported.
IMPORT_MARK = "SWEEP_IMPORT_MARK"
_LEAVE_THE_MARK = f"""

if {IMPORT_MARK!r} in __import__("os").environ:  # added by inference-sweep, to prove that this copy runs
    open(__import__("os").environ[{IMPORT_MARK!r}], "w").close()
"""
_IMPORT_ROOTS = ("", "python")  # vLLM's package is at the root of its checkout, and SGLang's is in python/
_LIST_COMPILED = """
import importlib.util
spec = importlib.util.find_spec(question)
package = spec and spec.submodule_search_locations and pathlib.Path(spec.submodule_search_locations[0])
files = package.rglob("*.so") if package else ()
answer = {str(file.relative_to(package.parent)): str(file) for file in files}
"""


def find_package(server: Server) -> Path:
    """The folder of the engine's package in its checkout. A router's checkout may hold the router's."""
    checkout, router = Path(str(server.runtime.source)), server.routed_by
    if not checkout.is_dir():
        raise RuntimeUnavailable(f"The source checkout {checkout} is not a folder.", "Correct server.source.")
    names = [str(server.engine)]
    if router and not server.is_worker:
        names.append(router.name.replace("-", "_"))
    for package in (checkout / root / name for name in names for root in _IMPORT_ROOTS):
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


def take_snapshot(package: Path, store: Path) -> Path:
    """Copies a package, and whatever else can be imported from the folder that holds it."""
    (store / "files").mkdir(parents=True, exist_ok=True)
    marked = package / "__init__.py"
    stored = {
        str(file.relative_to(package.parent)): _store(file, _LEAVE_THE_MARK if file == marked else "", store)
        for entry in package.parent.iterdir()
        if entry.suffix in (".py", ".so", ".egg-info", ".dist-info") or (entry / "__init__.py").exists()
        for file in files_in(entry)
    }
    snapshot = store / digest(stored)[:12]
    with build_lock(snapshot):
        if not snapshot.exists():
            with replacing(snapshot) as folder:
                for name, content in stored.items():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).hardlink_to(store / "files" / content)
    return snapshot


def files_in(path: Path) -> Iterator[Path]:
    """A file itself, or the files under a folder, without hidden ones and bytecode."""
    if path.is_file():
        yield path
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__pycache__"))]
        yield from filter(Path.is_file, (Path(folder, name) for name in names if not name.startswith(".")))


def _store(file: Path, appended: str, store: Path) -> str:
    """Returns its name in the store. It is read once, so the name fits even if it is being edited."""
    content = file.read_bytes() + appended.encode()
    mode = 0o555 if file.stat().st_mode & 0o100 else 0o444
    stored = store / "files" / f"{hashlib.sha256(content).hexdigest()}-{mode:o}"
    if not stored.exists():
        with tempfile.NamedTemporaryFile(dir=stored.parent) as copy, suppress(FileExistsError):
            copy.write(content)
            copy.flush()
            Path(copy.name).chmod(mode)
            stored.hardlink_to(copy.name)
    return stored.name


def _with_links(snapshot: Path, links: Mapping[str, str]) -> Path:
    """A copy of the snapshot with links to the runtime's own files, which may be inside a container."""
    linked = snapshot.with_name(f"{snapshot.name}-{digest(links)[:8]}")
    with build_lock(linked):
        if not linked.exists():
            with replacing(linked) as folder:
                shutil.copytree(snapshot, folder, copy_function=os.link)
                for name, target in links.items():
                    if (folder / name).parent.exists():
                        (folder / name).symlink_to(target)
    return linked
