"""Decides, on the driver, which compiled files a commit's Python may run on, and gathers what a node needs.

A commit is never built. It runs on the installed engine's compiled files if those were made from the same
code, and otherwise on those of a wheel that was.
"""

import re
import tomllib
import zipfile
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urljoin

import httpx

from sweep.core.errors import Failure, Status, UsageError
from sweep.core.files import cache_dir, replacing
from sweep.core.redact import hide_text
from sweep.core.words import some
from sweep.engines import get_engine
from sweep.engines.base import Engine
from sweep.model import Commit, Server
from sweep.plan.refs import Refs
from sweep.plan.repository import IMPORT_ROOTS, Repository
from sweep.runtimes.base import build_lock
from sweep.runtimes.source import InstalledEngine, Parcel

SAME_KERNELS = "same_kernels"  # the rule that a user can turn off
_NOT_COMPILED = ("*.md", "*/tests/*", "*/test/*", "*/benchmark/*", "*/benches/*", "*/docs/*")
_PIN = re.compile(r"\s*(?P<name>[\w.-]+)(\[.*?\])?\s*==\s*(?P<version>[\w.]+)[^;#]*(?P<marker>;)?")
_SERVING_EXTRAS = ("runtime_common", "srt")  # SGLang's dependencies were under these before 0.5.3


class Version(NamedTuple):
    """A commit, and a repository that has it."""

    repository: Repository
    commit: Commit

    @property
    def files(self) -> dict[str, str]:
        return self.repository.files(self.commit)


class Pin(NamedTuple):
    version: str
    file: str
    is_conditional: bool  # it is needed only on some platforms


class _NoWheel(Exception):
    """Its message says why, as a sentence."""


class Kernels:
    """`servers` are those of the plan. With `is_strict` off, a commit that would be refused runs anyway."""

    def __init__(self, refs: Refs, servers: Iterable[Server], is_strict: bool) -> None:
        self._refs, self._is_strict = refs, is_strict
        self._planned = [worker for server in servers for worker in server.workers if worker.runtime.commit]

    def parcel(self, server: Server, installed: InstalledEngine) -> Generator[str, None, Parcel]:
        """Yields lines of progress. Raises Failure if the commit cannot run on this engine."""
        try:
            return (yield from self._parcel(server, installed))
        except (UsageError, OSError) as error:
            raise Failure(Status.SETUP_FAILED, f"Cannot read {server.runtime.commit}: {error}") from None

    def _parcel(self, server: Server, installed: InstalledEngine) -> Generator[str, None, Parcel]:
        engine, own = get_engine(str(server.engine)), self._version_of(server)
        if (root := own.repository.import_root(own.commit, engine.name)) is None:
            raise Failure(Status.COMMIT_REFUSED, f"{own.commit} has no package {engine.name}.")
        archive = f"commits/{engine.name}-{own.commit.hash}.tar.gz"
        if not (cache_dir() / archive).exists():
            own.repository.archive(own.commit, root + engine.name, cache_dir() / archive)

        name, origin = f"{engine.name} {installed.version}", self._origin(installed)
        if origin:
            reference, kernels = origin, f"{name}, built from {origin.commit.short}"
            other = f"the installed {kernels}"
        else:
            reference, kernels = self._first_alike(server), f"{name}, built from an unknown commit"
            other = f"{reference.commit.short}, the run's first commit, and both would run on {name}"
        pins = _changed_pins(engine, installed, reference, own)
        compiled = _changed_sources(engine, reference, own)
        why_no_wheel = ""
        if compiled and origin and engine.wheel_index and not pins:
            try:
                built, wheel = yield from _wheel_for(engine, installed, own)
                return Parcel(
                    archive,
                    f"the wheel of {built.commit.short}",
                    wheel,
                    _built(_wheel_files(wheel), built.files),
                )
            except _NoWheel as error:
                why_no_wheel = f" {error}"
        if pins or compiled:
            differences = some([*pins, *compiled])
            if self._is_strict:
                raise Failure(
                    Status.COMMIT_REFUSED,
                    f"{own.commit} differs in compiled code or pinned dependencies from {other}: "
                    f"{differences}.{why_no_wheel} Give it an image or requirements that were built from "
                    f"it. To run only its Python anyway, add +rules.{SAME_KERNELS}=null.",
                )
            kernels += f", without this commit's {differences}"
        tracked = origin.files if origin else own.repository.ever_tracked
        return Parcel(archive, kernels, None, _built(installed.files, tracked))

    def _version_of(self, server: Server) -> Version:
        assert server.runtime.source and server.runtime.commit
        return Version(self._refs.repository(server.runtime.source), server.runtime.commit)

    def _origin(self, installed: InstalledEngine) -> Version | None:
        """What the installed engine was built from. A build that names its commit is not known by a tag."""
        name = installed.commit or f"refs/tags/v{installed.version.partition('+')[0]}"
        for repository in self._refs.repositories:
            if commit := repository.commit(name):
                return Version(repository, commit)
        return None

    def _first_alike(self, server: Server) -> Version:
        """The plan's first commit on the same installed engine, which is the baseline's if it has one."""
        wanted = (server.engine, server.without_commit().runtime)
        alike = (each for each in self._planned if (each.engine, each.without_commit().runtime) == wanted)
        return self._version_of(next(alike, server))


def _built(files: Iterable[str], tracked: Iterable[str]) -> tuple[str, ...]:
    """The files that a build made. Any other comes from the commit, or else was deleted or renamed."""
    sources = set(tracked)
    return tuple(file for file in files if not any(root + file in sources for root in IMPORT_ROOTS))


def _matches(path: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in patterns)


def _changed_sources(engine: Engine, one: Version, other: Version) -> list[str]:
    changed = {path for path, _ in one.files.items() ^ other.files.items()}
    compiled = (path for path in changed if _matches(path, engine.compiled_sources))
    return sorted(path for path in compiled if not _matches(path, _NOT_COMPILED))


def _changed_pins(engine: Engine, installed: InstalledEngine, reference: Version, own: Version) -> list[str]:
    """A pin that changed is no obstacle if that very version is installed."""
    files = [file.format(device=installed.device) for file in engine.pin_files]
    earlier, changed = _pins(reference, files), []
    for name, pins in _pins(own, files).items():
        present, versions = installed.packages.get(name), {pin.version for pin in pins}
        if versions == {pin.version for pin in earlier.get(name, [])}:
            continue
        is_met = present.partition("+")[0] in versions if present else all(p.is_conditional for p in pins)
        if not is_met:
            changed.append(
                f"{pins[0].file} ({name}=={pins[0].version}, and {present or 'none'} is installed)"
            )
    return changed


def _pins(version: Version, files: Sequence[str]) -> dict[str, list[Pin]]:
    """By package. One may have a pin for each platform."""
    pins: dict[str, list[Pin]] = {}
    for file in files:
        for line in _requirements(file, version.repository.read(version.commit, file)):
            if pin := _PIN.match(line):
                name = re.sub(r"[-_.]+", "-", pin["name"]).lower()
                pins.setdefault(name, []).append(Pin(pin["version"], file, bool(pin["marker"])))
    return pins


def _requirements(file: str, text: str) -> list[str]:
    if not file.endswith(".toml"):
        return text.splitlines()
    try:
        project = tomllib.loads(text).get("project", {})
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"its {file} is not valid: {error}.") from None
    extras = project.get("optional-dependencies", {})
    return [
        *project.get("dependencies", []),
        *(line for name in _SERVING_EXTRAS for line in extras.get(name, [])),
    ]


def _wheel_for(
    engine: Engine, installed: InstalledEngine, own: Version
) -> Generator[str, None, tuple[Version, str]]:
    """A wheel's commit, and its path in the cache. Only the main branch has wheels, so a commit may take
    that of its merge base.
    """
    if not installed.variant:
        raise _NoWheel(f"No wheels are published for {installed.device}.")
    candidates = [own]
    base = own.repository.fork_point(own.commit)
    if base and base != own.commit and not _changed_sources(engine, Version(own.repository, base), own):
        candidates.append(Version(own.repository, base))
    kind = f"{installed.variant}-{installed.architecture}"
    wheels = [(each, f"wheels/{engine.name}-{each.commit.hash}-{kind}.whl") for each in candidates]
    for built, wheel in wheels:
        if (cache_dir() / wheel).exists():
            return built, wheel
    index = str(engine.wheel_index).rstrip("/")
    try:
        for built, wheel in wheels:
            folder = f"{index}/{built.commit.hash}/{installed.variant}/{engine.name}/"
            if url := _wheel_url(folder, installed.architecture):
                yield f"Downloading the wheel of {built.commit}. This is done once."
                _download(url, cache_dir() / wheel)
                return built, wheel
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, zipfile.BadZipFile) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise _NoWheel(hide_text(f"No wheel could be fetched from {index}: {cause}.")) from None
    raise _NoWheel(hide_text(f"{index} has no {kind} wheel of that code."))


def _wheel_url(folder: str, architecture: str) -> str | None:
    response = httpx.get(f"{folder}metadata.json", follow_redirects=True, timeout=30)
    if response.status_code in (403, 404):  # a bucket that may not be listed answers 403 for what it lacks
        return None
    with suppress(KeyError, TypeError):
        for wheel in response.raise_for_status().json():
            if architecture in wheel["platform_tag"]:
                return urljoin(folder, str(wheel["path"]))
    return None


def _download(url: str, file: Path) -> None:
    with build_lock(file):
        if file.exists():
            return
        with replacing(file) as partial, httpx.stream("GET", url, follow_redirects=True, timeout=60) as reply:
            with partial.open("wb") as written:
                written.writelines(reply.raise_for_status().iter_bytes())
            zipfile.ZipFile(partial).close()  # what is no wheel must not stay in the cache


def _wheel_files(wheel: str) -> list[str]:
    """Those of its packages, without its metadata."""
    with zipfile.ZipFile(cache_dir() / wheel) as opened:
        names = [name for name in opened.namelist() if not name.endswith("/")]
    return [name for name in names if not name.partition("/")[0].endswith((".dist-info", ".data"))]
