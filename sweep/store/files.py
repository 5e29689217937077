"""Writes and reads the tables and the journal, which has a line for every row that was ever saved."""

import json
import os
import zlib
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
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


class _Line(msgspec.Struct):
    format_version: int
    table: str = ""
    crc32: int = 0
    row: msgspec.Raw = msgspec.Raw(b"{}")


def read_journal(path: Path) -> list[tuple[str, Row]]:
    """Each saved row with the name of its table. Lines that are cut short or damaged are skipped."""
    entries = []
    for text in path.read_bytes().split(b"\n") if path.exists() else ():
        try:
            line = msgspec.json.decode(text, type=_Line)
        except ValueError:
            continue
        require_known_format(line.format_version, path)
        if zlib.crc32(line.row) == line.crc32:
            row = msgspec.json.decode(line.row)
            times = {
                name: datetime.fromisoformat(row[name]) for name in row if name.endswith("_at") and row[name]
            }
            entries.append((line.table, row | times))
    return entries


def append_to_journal(path: Path, table: str, rows: list[Row]) -> None:
    """Returns once the rows are on disk. They start on a new line even if the last one was cut short."""
    encoded = [msgspec.json.encode(row) for row in rows]
    lines = [
        msgspec.json.encode(_Line(FORMAT_VERSION, table, zlib.crc32(row), msgspec.Raw(row)))
        for row in encoded
    ]
    with path.open("a+b") as journal:
        torn = journal.tell() and os.pread(journal.fileno(), 1, journal.tell() - 1) != b"\n"
        journal.write(b"\n".join([*([b""] if torn else []), *lines, b""]))
        journal.flush()
        os.fsync(journal.fileno())
