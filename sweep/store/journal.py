"""The journal has one line for every row that was ever saved. The tables are rebuilt from it."""

import os
import zlib
from datetime import datetime
from pathlib import Path

import msgspec

from sweep.columns.schema import FORMAT_VERSION
from sweep.store.files import Row, require_known_format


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
