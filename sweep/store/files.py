"""Writing a file whole or not at all, and reading a table of a known format."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sweep.columns.schema import FORMAT_VERSION
from sweep.core.errors import UsageError

Row = dict[str, Any]  # a row that is being built or saved; whole rows have the types in sweep.columns


class DamagedFile(UsageError):
    """A table is missing or cannot be read."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Readers of a folder of Parquet files pass over names that start with a dot.
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_table(path: Path, table: pa.Table, run: Mapping[str, Any] | None = None) -> None:
    metadata = {"format_version": str(FORMAT_VERSION)} | ({"run": json.dumps(run)} if run else {})
    with replacing(path) as partial:
        pq.write_table(table.replace_schema_metadata(metadata), partial, write_page_checksum=True)


def read_table(path: Path, columns: list[str] | None = None) -> pa.Table:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            table = file.read(columns)
        version = int((table.schema.metadata or {})[b"format_version"])
    except KeyError:
        raise DamagedFile(f"{path} was not written by inference-sweep: it has no format version.") from None
    except (OSError, ValueError, pa.ArrowException) as error:
        raise DamagedFile(f"Cannot read {path}: {error}") from None
    require_known_format(version, path)
    return table


def require_known_format(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade inference-sweep."
        )


def rows_of(table: pa.Table) -> list[Row]:
    rows: list[Row] = table.to_pylist(maps_as_pydicts="strict")
    return rows
