"""Writes and reads tables of a known format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sweep.columns.schema import FORMAT_VERSION
from sweep.core.errors import UsageError
from sweep.core.files import replacing

Row = dict[str, Any]  # a row that is being built or saved; whole rows have the types in sweep.columns


class DamagedFile(UsageError):
    """A table is missing or cannot be read."""


def write_table(path: Path, table: pa.Table, run: Mapping[str, Any] | None = None) -> None:
    metadata = {"format_version": str(FORMAT_VERSION)} | ({"run": json.dumps(run)} if run else {})
    path.parent.mkdir(parents=True, exist_ok=True)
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
    """Many of a table's columns are all null, and converting those would take most of the time."""
    nulls = dict.fromkeys(table.column_names)
    filled = table.select([name for name in nulls if table[name].null_count < len(table)])
    return [nulls | row for row in filled.to_pylist(maps_as_pydicts="strict")]
