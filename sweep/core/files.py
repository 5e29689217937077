"""Where the runner keeps things, how it reads a user's text, and how it writes a file whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

USERS_ENCODING = "utf-8-sig"  # UTF-8, which Windows begins with a byte order mark
PACKAGE = Path(__file__).parents[1]
# A wheel holds conf/ inside the package; a checkout holds it beside it.
BUNDLED_CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
CACHE_VARIABLE = "SWEEP_CACHE_DIR"


def cache_dir(environ: Mapping[str, str] = os.environ) -> Path:
    """Holds images, engine environments, compile caches and eval data."""
    if chosen := environ.get(CACHE_VARIABLE):
        return absolute(chosen)
    return Path(environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "inference-sweep"


def hub_cache(environ: Mapping[str, str]) -> Path:
    from huggingface_hub import constants

    return cache_dir(environ) / "hub" if environ.get(CACHE_VARIABLE) else absolute(constants.HF_HUB_CACHE)


def absolute(path: str) -> Path:
    """As a shell would read it: `~` is a home directory, and an unknown `~name` stays as written."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 - pathlib's raises instead


def read_text(path: Path) -> str:
    return path.read_text(encoding=USERS_ENCODING)


@contextmanager
def replacing(path: Path, *, concurrent: bool = False, sync: bool = True) -> Iterator[Path]:
    """Yields a place for a new file or folder, which becomes `path` once it is whole.

    It clears what a killed writer left there. So without a lock, several writers need `concurrent`.
    """
    # Readers of a folder of Parquet files pass over names that start with a dot.
    writer = f".{uuid.uuid4().hex}" if concurrent else ""
    partial = path.with_name(f".{path.name}{writer}.partial")
    _remove(partial)
    try:
        yield partial
        if sync and partial.is_file():
            with partial.open("rb") as written:
                os.fsync(written.fileno())
        partial.replace(path)
    finally:
        _remove(partial)


def write_bytes(path: Path, content: bytes, *, concurrent: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, concurrent=concurrent) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str, *, concurrent: bool = False) -> None:
    write_bytes(path, text.encode(), concurrent=concurrent)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
