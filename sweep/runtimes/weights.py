"""Checkpoints and tokenizers: downloads from the Hugging Face hub at a known commit, and users' folders."""

import json
import os
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from sweep.core.errors import Failure, Status
from sweep.core.files import cache_dir, write_text
from sweep.core.files import hub_cache as hub_cache
from sweep.core.tokenizer import FILES as TOKENIZER_FILES
from sweep.model import digest
from sweep.node.actors import in_daemon_thread

_OTHER_FORMATS = (
    "onnx/*",
    "original/*",
    "runs/*",
    "*.onnx",
    "*.gguf",
    "*.h5",
    "*.msgpack",
    "*.ot",
    "*.tflite",
)
_ANSWER_S = 5
_PROGRESS_S = 10
_MAX_LINKS = 40  # in a row, as Linux allows


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None  # as the recipe asks for it: a branch, a tag or a commit
    tokenizer_only: bool = False
    token: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def folder(self, cache: Path) -> Path:
        return cache / f"models--{self.name.replace('/', '--')}"

    def ref(self, cache: Path) -> Path:
        """The file that tells an offline engine which commit the revision stands for."""
        return self.folder(cache) / "refs" / (self.revision or "main")


@dataclass(frozen=True)
class Snapshot:
    """A repository at one commit, and what the cache still lacks of it."""

    repository: Repository
    folder: Path
    missing: Mapping[str, int] = field(default_factory=dict)  # file name -> bytes
    offline_note: str | None = None  # for the user, if the hub did not answer and the cache's copy is used

    @property
    def commit(self) -> str:
        return self.folder.name


def look_up(repository: Repository, cache: Path, commit: str | None = None) -> Snapshot:
    """Asks the hub what to download. If the hub does not answer, a whole copy in the cache will do."""
    from huggingface_hub import HfApi, RepoFile, hf_hub_url

    hub, revision = HfApi(token=repository.token), commit or repository.revision
    try:
        info = hub.model_info(repository.name, revision=revision, timeout=_ANSWER_S)
        found = info.sha
        if any(file.rfilename == "config.json" for file in info.siblings or ()) and not info.gated:
            # Some mirrors make up `info.sha`, and serve the files under their real commit.
            url = hf_hub_url(repository.name, "config.json", revision=revision)
            found = hub.get_hf_file_metadata(url=url, timeout=_ANSWER_S).commit_hash
        folder = repository.folder(cache) / "snapshots" / str(found)
        entries = hub.list_repo_tree(repository.name, recursive=True, revision=found)
        sizes = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
        missing = {name: sizes[name] for name in _wanted(sizes, repository) if not (folder / name).exists()}
        if missing and info.gated:  # anyone may list a gated repository
            hub.auth_check(repository.name)
    except Exception as error:  # the hub's errors share no base class
        if cached := _cached(repository, cache, commit):
            note = f"The hub was not reached, so {repository} is the cached revision {cached.name[:12]}."
            return Snapshot(repository, cached, offline_note=note)
        raise _explain(error, repository, cache) from None
    return Snapshot(repository, folder, missing)


def download(snapshot: Snapshot) -> Generator[str, None, None]:
    """Fetches what is missing, and yields lines of progress meanwhile."""
    repository, cache = snapshot.repository, snapshot.folder.parents[2]
    if snapshot.offline_note:
        yield snapshot.offline_note
    if snapshot.missing:
        total, began = sum(snapshot.missing.values()), time.monotonic()
        yield f"Downloading {repository} into {cache}: {total / 1e9:.2f} GB in {len(snapshot.missing)} files."
        done = in_daemon_thread(lambda: _fetch(snapshot, cache))  # so that Ctrl-C does not wait for it
        while not wait([done], _PROGRESS_S).done:
            arrived = _bytes_arrived(snapshot)
            speed = arrived / (time.monotonic() - began)
            yield f"  {repository}: {arrived / 1e9:.2f} of {total / 1e9:.2f} GB, at {speed / 1e6:.0f} MB/s"
        if error := done.exception():
            raise _explain(error, repository, cache)
    # A later run with no network starts from this ref, so it moves only to a snapshot that is whole.
    ref = repository.ref(cache)
    if not ref.exists() or (snapshot.missing and not repository.tokenizer_only):
        with suppress(OSError):  # the site may keep the cache read-only
            _write_ref(ref, snapshot.commit)


def pinned_cache(snapshots: Iterable[Snapshot], environ: Mapping[str, str]) -> Path:
    """A folder of links that looks like the hub's cache, in which each name means the run's own commit.

    An engine is given a model's name, and looks it up in the cache. Another run may have moved it there.
    The path depends on the commits alone, because the engines' compile caches are keyed by it.
    """
    cache, commits = hub_cache(environ), {snapshot.repository: snapshot.commit for snapshot in snapshots}
    view = cache_dir(environ) / "pinned" / digest(str(cache), {str(r): c for r, c in commits.items()})
    for repository, commit in commits.items():
        _write_ref(repository.ref(view), commit)
        _link_entries(repository.folder(cache), repository.folder(view))
    _link_entries(cache, view)
    return view


def _wanted(names: Iterable[str], repository: Repository) -> list[str]:
    if repository.tokenizer_only:
        return [name for name in names if name in TOKENIZER_FILES]
    names = [name for name in names if not any(fnmatch(name, pattern) for pattern in _OTHER_FORMATS)]
    has_safetensors = any(name.endswith(".safetensors") for name in names)
    return [name for name in names if not (has_safetensors and name.endswith((".bin", ".pth")))]


def _cached(repository: Repository, cache: Path, commit: str | None) -> Path | None:
    ref = repository.ref(cache)
    commit = commit or (ref.read_text().strip() if ref.is_file() else repository.revision)
    folder = repository.folder(cache) / "snapshots" / str(commit)
    if repository.tokenizer_only:
        return folder if any((folder / name).exists() for name in TOKENIZER_FILES) else None
    return folder if (folder / "config.json").exists() and not missing_files(folder) else None


def _explain(error: BaseException, repository: Repository, cache: Path) -> Failure:
    from huggingface_hub import errors

    name = repository.name
    match error:
        case errors.GatedRepoError():
            cause = "it is gated. Accept its terms on the hub, and set HF_TOKEN."
        case errors.RevisionNotFoundError():
            cause = "the hub no longer has that revision. Correct it, or run into a new results_dir."
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            cause = "the hub has no such repository. Correct the name, or set HF_TOKEN if it is private."
        case _:
            said = " ".join(str(error).split())[:200]
            cause = (
                f"{cache} holds no whole copy, and the download failed ({said}). "
                f"Run `python -m sweep stage` where the hub can be reached, or add +weights.{name}=DIR."
            )
    what = "the tokenizer of " if repository.tokenizer_only else ""
    return Failure(Status.SETUP_FAILED, f"Cannot get {what}{repository}: {cause}")


def _fetch(snapshot: Snapshot, cache: Path) -> None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    folder = snapshot_download(
        snapshot.repository.name,
        revision=snapshot.commit,
        cache_dir=cache,
        token=snapshot.repository.token,
        allow_patterns=list(snapshot.missing),
    )
    # When the network fails, the library returns whatever part of the snapshot is there.
    if lacking := [name for name in snapshot.missing if not Path(folder, name).exists()]:
        raise OSError(f"{lacking[0]} did not arrive")


def _bytes_arrived(snapshot: Snapshot) -> int:
    arrived = sum(size for name, size in snapshot.missing.items() if (snapshot.folder / name).exists())
    for partial in snapshot.folder.parents[1].glob("blobs/*.incomplete"):
        with suppress(FileNotFoundError):  # it has just been finished
            arrived += partial.stat().st_size
    return arrived


def _write_ref(ref: Path, commit: str) -> None:
    """Other nodes may be reading it."""
    if not (ref.is_file() and ref.read_text() == commit):
        write_text(ref, commit, concurrent=True)


def _link_entries(source: Path, view: Path) -> None:
    for entry in source.iterdir():
        # That lists the files that we skip too. With it, an offline engine takes the snapshot for partial.
        if entry.name == "trees":
            continue
        with suppress(FileExistsError):
            (view / entry.name).symlink_to(entry)


def own_folder(name: str) -> Path:
    """The folder that a user named, or the one that holds the file that they named."""
    path = Path(name)
    if not path.exists():
        raise Failure(
            Status.SETUP_FAILED, f"There is no folder {name}. Correct the path, or mount it on this node."
        )
    return path.parent if path.is_file() else path


def missing_files(folder: Path) -> list[str]:
    """The shards that the checkpoint's index lists, but that are absent or are links to nothing."""
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [path.name for path in folder.glob("*.safetensors") if not path.exists()]
    try:
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
    except (ValueError, LookupError):
        return [index.name]
    return sorted(shard for shard in shards if not (folder / shard).exists())


def commit_of(folder: Path) -> str | None:
    """The hub's commit, if the folder is a snapshot in a Hugging Face cache."""
    real = folder.resolve()
    return real.name if real.parent.name == "snapshots" and len(real.name) == 40 else None


def mounts_for_links(folder: Path) -> list[str]:
    """What a container must mount, as OUTSIDE:INSIDE, for the folder's links to lead somewhere.

    A Hugging Face snapshot holds nothing but links into `../../blobs`.
    """
    hops = (hop for path in folder.rglob("*") for hop in _hops(path))
    folders = {(out, into) if out.is_dir() else (out.parent, into.parent) for out, into in hops}
    return sorted(f"{out}:{into}" for out, into in folders if not into.is_relative_to(folder))


def _hops(link: Path) -> Iterator[tuple[Path, Path]]:
    """Where a link leads, step by step: on this node, and as a container would read it."""
    outside = inside = link
    for _ in range(_MAX_LINKS):
        if not (outside.is_symlink() and outside.exists()):
            return
        target = outside.parent / outside.readlink()
        inside = Path(os.path.normpath(inside.parent / outside.readlink()))
        outside = target.parent.resolve() / target.name
        yield outside, inside
