"""Reads a file of JSON records one at a time, so that a large file is never in memory whole."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from sweep.errors import UsageError

MAX_BYTES = 2**30
_READ_CHARACTERS = 2**20
_NOT_SPACE = re.compile(r"\S")
_UNDECODED = re.compile("[\udc80-\udcff]")  # how `surrogateescape` marks a byte that is not UTF-8


def too_large(path: Path, max_bytes: int = MAX_BYTES) -> UsageError:
    return UsageError(f"{path} holds more than {max_bytes >> 30} GiB, which is the limit. Use a part of it.")


def read_records(path: Path, max_bytes: int | None = None) -> Iterator[tuple[str, Any]]:
    """Yields the place and the content of each record in JSON Lines or in a JSON array."""
    max_bytes = max_bytes or MAX_BYTES
    if path.stat().st_size > max_bytes:
        raise too_large(path, max_bytes)
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            scanner = _Scanner(file, path, max_bytes)
            yield from _entries(scanner) if scanner.take("[") else _lines(scanner)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is not a whole gzip file: {error}.") from None


class _Scanner:
    """Keeps the unread part of the last block of a file, and the number of the line at which it starts."""

    def __init__(self, file: IO[str], path: Path, max_bytes: int) -> None:
        self._file, self._path, self._decode = file, path, json.JSONDecoder().raw_decode
        self._text, self._at, self._characters = "", 0, 0
        self.line, self._max_bytes = 1, max_bytes

    def peek(self) -> str:
        """Skips white space, and returns the next character, which is empty at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        taken = self.peek() == character
        self._at += taken
        return taken

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # JSON breaks no token across lines, so a fault before the last line is not for want of text.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    self._move_to(self._at + len(self._text[self._at : error.pos].rstrip()))
                    raise self.refusal("this is not valid JSON") from None
            except (RecursionError, ValueError):
                raise self.refusal("this is nested too deeply, or has a number that is too long") from None
            else:
                self._move_to(end)
                return value

    def refusal(self, why: str) -> UsageError:
        return UsageError(f"{self._path}, line {self.line}: {why}.")

    def _move_to(self, place: int) -> None:
        self.line += self._text.count("\n", self._at, place)
        self._at = place

    def _read_more(self) -> bool:
        if not (more := self._file.read(max(_READ_CHARACTERS, len(self._text) - self._at))):
            return False
        self._text, self._at = self._text[self._at :] + more, 0
        self._characters += len(more)
        if self._characters > self._max_bytes:
            raise too_large(self._path, self._max_bytes)
        if len(self._text) - len(more) >= MAX_BYTES:
            raise self.refusal("this record is longer than 1 GiB, which is the limit")
        if not more.isascii() and (undecoded := _UNDECODED.search(self._text)):
            self._move_to(undecoded.start())
            raise self.refusal("this is not UTF-8. Save the file as UTF-8")
        return True


def _lines(scanner: _Scanner) -> Iterator[tuple[str, Any]]:
    while scanner.peek():
        yield f"line {scanner.line}", scanner.value()


def _entries(scanner: _Scanner) -> Iterator[tuple[str, Any]]:
    number = 0
    while not scanner.take("]"):
        if number and not scanner.take(","):
            raise scanner.refusal("this is not valid JSON")
        number += 1
        yield f"entry {number}", scanner.value()
    if scanner.peek():
        raise scanner.refusal("there is more text after the end of the list. Write one mapping on each line")
