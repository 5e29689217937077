"""Finds what would keep servers from starting on this node. It downloads nothing and loads no model."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

from sweep.core.errors import Failure, Status
from sweep.core.files import cache_dir
from sweep.core.tokenizer import FILES as TOKENIZER_FILES
from sweep.core.tokenizer import Tokenizer
from sweep.model import Server
from sweep.runtimes import cached_runtime, check_runtime, weights
from sweep.runtimes.base import Download, Finding, NoRoom, Problem, Unchecked
from sweep.runtimes.engine_parser import parser_findings
from sweep.runtimes.staging import Pins, distinct_needs, own_paths, repositories

_SPARE_BYTES = 10**9  # for logs, compile caches and whatever else shares the disk
_ELSEWHERE = "Set cache_dir to a folder that has room, such as the node's own NVMe disk."
_COMMITS_UNCHECKED = Unchecked(
    "A server with a ref has not had its flags parsed, nor its compiled code compared with the installed "
    "engine's. `stage` and the run make that comparison before any server boots."
)


def check_node(servers: Iterable[Server], environ: Mapping[str, str], pins: Pins) -> dict[str, list[Finding]]:
    """The findings for each staging key. These checks are cheap, so every run makes them."""
    distinct = distinct_needs(servers)
    # Side by side, because each may wait for a registry or a hub that does not answer.
    with ThreadPoolExecutor(16) as pool:
        pending = {
            key: [pool.submit(list, failure_as_problem(check)) for check in _checks(server, environ, pins)]
            for key, server in distinct.items()
        }
    findings = {key: [each for check in checks for each in check.result()] for key, checks in pending.items()}
    downloads = {each for found in findings.values() for each in found if isinstance(each, Download)}
    for group in _by_disk(downloads):
        problems = list(_check_room(group))
        for found in findings.values():
            found += problems if set(group).intersection(found) else []
    return findings


def check_node_and_commands(
    servers: Sequence[Server], environ: Mapping[str, str], pins: Pins
) -> list[Finding]:
    real = [server for server in servers if not server.simulated]
    commits = [_COMMITS_UNCHECKED] if any(_runs_a_commit(server) for server in real) else []
    real = [server for server in real if not _runs_a_commit(server)]
    commands = parser_findings(real, lambda one: cached_runtime(one, environ, pins.image_of(one)), environ)
    return [*chain(*check_node(servers, environ, pins).values()), *commands, *commits]


def _runs_a_commit(server: Server) -> bool:
    return any(member.runtime.commit for member in server.members)


def check_tokenizer(name: str, environ: Mapping[str, str]) -> Iterator[Finding]:
    """For a server that someone else runs, which needs nothing else here."""
    return chain(*_model_checks(Server(model=name, tokenizer=name), environ, Pins()))


def failure_as_problem(check: Iterable[Finding]) -> Iterator[Finding]:
    """The findings of a check. If a Failure cuts it short, that is the last of them."""
    try:
        yield from check
    except Failure as failure:
        yield Problem(failure.message, "")


def as_failure(findings: Iterable[Finding]) -> Failure | None:
    problems = [f"{each.what} {each.remedy}".strip() for each in findings if isinstance(each, Problem)]
    return Failure(Status.SETUP_FAILED, " ".join(dict.fromkeys(problems))) if problems else None


def _checks(server: Server, environ: Mapping[str, str], pins: Pins) -> Iterator[Iterator[Finding]]:
    if server.simulated:
        return
    yield check_runtime(server, environ, server.cpu_architecture, pins.image_of(server))
    yield check_writable(cache_dir(environ), "cache_dir")
    yield from _model_checks(server, environ, pins)


def _model_checks(server: Server, environ: Mapping[str, str], pins: Pins) -> Iterator[Iterator[Finding]]:
    yield from map(partial(_check_folder, server), own_paths(server))
    for repository in repositories(server):
        yield _check_repository(server, repository, environ, pins)


def _check_folder(server: Server, name: str) -> Iterator[Finding]:
    folder = weights.own_folder(name)
    needs_weights = name in server.checkpoints and server.flags.get("load-format") != "dummy"
    if needs_weights and (missing := weights.missing_files(folder)):
        yield Problem(
            f"The checkpoint in {name} lacks {len(missing)} of its files, such as {missing[0]}.",
            "Download or copy it again, with the files that its links lead to.",
        )
    if name == server.tokenizer:
        yield from _load_tokenizer(folder)


def _check_repository(
    server: Server, repository: weights.Repository, environ: Mapping[str, str], pins: Pins
) -> Iterator[Finding]:
    snapshot, cache = pins.snapshot_of(repository, environ), weights.hub_cache(environ)
    if snapshot.offline_note:
        yield Unchecked(snapshot.offline_note)
    if snapshot.missing:
        yield Download(str(repository), str(cache), sum(snapshot.missing.values()))
        yield from check_writable(cache, "cache_dir")
    if repository.name == server.tokenizer and snapshot.missing.keys().isdisjoint(TOKENIZER_FILES):
        yield from _load_tokenizer(snapshot.folder)


def _load_tokenizer(folder: Path) -> Iterator[Finding]:
    try:
        Tokenizer.from_folder(folder)
    except Failure as failure:
        yield Problem(f"{failure.message}.", "Name the model's tokenizer with tokenizer=NAME_OR_DIR.")


def check_writable(folder: Path, key: str) -> Iterator[Finding]:
    existing = _nearest_existing(folder)
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        yield Problem(f"The folder {folder} cannot be written.", f"Set {key} to one that can.")


def _by_disk(downloads: Iterable[Download]) -> Iterable[list[Download]]:
    disks = defaultdict(list)
    for download in sorted(downloads, key=lambda download: download.name):
        disks[_nearest_existing(Path(download.folder)).stat().st_dev].append(download)
    return disks.values()


def _check_room(downloads: Sequence[Download]) -> Iterator[Problem]:
    """`downloads` all go to one disk."""
    needed = sum(download.size_bytes or 0 for download in downloads)
    folder = max(downloads, key=lambda download: download.size_bytes or 0).folder
    free = shutil.disk_usage(_nearest_existing(Path(folder))).free
    if needed + min(needed, _SPARE_BYTES) > free:
        names = ", ".join(download.name for download in downloads)
        yield NoRoom(
            f"{folder} has {free / 1e9:,.1f} GB free, "
            f"which is too little for {needed / 1e9:,.1f} GB of downloads ({names}).",
            _ELSEWHERE,
        )


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110 - it never raises
