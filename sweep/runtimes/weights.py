"""A folder that holds a checkpoint or a tokenizer."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from sweep.core.errors import Failure
from sweep.core.status import Status

_MAX_LINKS = 40  # in a row, as Linux allows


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
