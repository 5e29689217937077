"""Reads a user's file of JSON records one at a time, and says in plain words what is wrong with one."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar, overload

import msgspec

from sweep.core.errors import UsageError
from sweep.core.files import USERS_ENCODING

MAX_BYTES = 2**30
MAX_UNPACKED_BYTES = 2**32  # of gzip files, whose size is known only once they are read
MAX_RECORDS = 2_000_000
# One record is in memory whole, where a number takes 40 bytes, and a text, list or mapping 60 or more.
MAX_RECORD_BYTES = 2**28
MAX_RECORD_VALUES = 40_000_000
MAX_RECORD_OBJECTS = 4_000_000

_READ_CHARACTERS = 2**20
_NOT_SPACE = re.compile(r"\S")
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_UNDECODED = re.compile("[\udc80-\udcff]")  # how `surrogateescape` marks a byte that is not UTF-8

T = TypeVar("T")
_TYPES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}
_TYPES |= {"array": "a list", "object": "a mapping", "|": "or"}
_PHRASES = {"Object missing required field": "lacks the key", "Object contains unknown field": "cannot have"}


def in_units(size: int) -> str:
    return f"{size >> 30} GiB" if size >> 30 else f"{size >> 20} MiB"


def too_large(name: object, limit: str) -> UsageError:
    return UsageError(f"{name} holds more than {limit}, which is the limit. Use a part of it.")


def check_size(name: object, paths: Sequence[Path], max_bytes: int) -> int:
    """Returns the files' size, or refuses them as too large, far sooner than using their records would."""
    import numpy as np  # slow to import, and most plans read no file

    files = [path for path in paths if path.is_file()]  # a pipe can be read only once
    size = sum(path.stat().st_size for path in files if not _is_gzip(path))
    unpacked = mappings = lines = 0
    for path in files:
        with _opened(path, "rb") as file:
            while size <= max_bytes and (block := file.read(_READ_CHARACTERS)):
                codes = np.frombuffer(block, np.uint8)
                opens = codes == ord("{")
                mappings += int(np.count_nonzero(opens))
                lines += int(np.count_nonzero(opens[1:] & (codes[:-1] == ord("\n"))))  # each is a record
                if _is_gzip(path):
                    size, unpacked = size + len(block), unpacked + len(block)
                if unpacked > MAX_UNPACKED_BYTES:
                    raise too_large(name, f"{in_units(MAX_UNPACKED_BYTES)} in gzip files")
                check_count(name, lines)
    if size > max_bytes:
        raise too_large(name, in_units(max_bytes))
    if mappings > MAX_RECORDS and size <= MAX_BYTES:  # to count a larger set takes as long as to read it
        _count_records(name, files)
    return size


def check_count(name: object, records: int) -> None:
    if records > MAX_RECORDS:
        raise too_large(name, f"{MAX_RECORDS:,} records")


def _count_records(name: object, files: Sequence[Path]) -> None:
    outline = _Outline()
    for path in files:
        with _opened(path, "rt", encoding=USERS_ENCODING, errors="replace") as file:
            block = file.read(_READ_CHARACTERS).lstrip()
            outline.depth = -1 if block.startswith("[") else 0  # an array's entries are its records
            while block and not outline.exceeded:  # the reader refuses that, with its line
                outline.add(block)
                check_count(name, outline.records)
                block = file.read(_READ_CHARACTERS)


def read_records(path: Path, max_bytes: int) -> Iterator[tuple[str, Any]]:
    """Yields the place and the content of each record in JSON Lines or in a JSON array."""
    with _opened(path, "rt", encoding=USERS_ENCODING, errors="surrogateescape") as file:
        scanner = _Scanner(file, path, max_bytes)
        yield from _entries(scanner) if scanner.take("[") else _lines(scanner)


@contextmanager
def refusing_at(path: Path, place: str) -> Iterator[None]:
    """Turns what is wrong with one record into a refusal that names it."""
    try:
        yield
    except UnicodeEncodeError:  # JSON can escape half of a surrogate pair, which no tokenizer accepts
        raise UsageError(f"{path}, {place}: its text has half of a Unicode character.") from None
    except ValueError as error:
        raise UsageError(f"{path}, {place}: {error}.") from None
    except RecursionError:
        raise UsageError(f"{path}, {place}: this is nested too deeply.") from None


@overload
def convert(record: Any, kind: type[T], name: str = "it") -> T: ...
@overload
def convert(record: Any, kind: Any, name: str = "it") -> Any: ...
def convert(record: Any, kind: Any, name: str = "it") -> Any:
    """Raises ValueError with a phrase such as "max_tokens should be a whole number, not text".

    `name` is what to call the record as a whole.
    """
    try:
        return msgspec.convert(record, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).replace("`", "").partition(" - at $")
    if problem.startswith("Expected "):
        words = problem.removeprefix("Expected ").replace(" | null", "").replace(", got", ", not")
        problem = "should be " + re.sub(r"\w+|\|", lambda word: _TYPES.get(word[0], word[0]), words)
    for theirs, ours in _PHRASES.items():
        problem = problem.replace(theirs, ours)
    raise ValueError(f"{place[1:] if place.startswith('.') else name + place} {problem}")


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def _opened(path: Path, mode: str, **options: Any) -> Iterator[Any]:
    try:
        with gzip.open(path, mode, **options) if _is_gzip(path) else path.open(mode, **options) as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is not a whole gzip file: {error}.") from None


class _Outline:
    """Counts the records that end, and what the open one holds, without building them."""

    def __init__(self) -> None:
        self.characters = self.values = self.objects = self.records = self.depth = 0
        self._in_string, self._escape = False, b""

    def add(self, text: str) -> None:
        unescaped = (self._escape + text.encode(errors="replace")).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if unescaped.endswith(b"\\") else b""
        pieces = unescaped.translate(None, _NOT_PUNCTUATION).split(b'"')
        punctuation = b"".join(pieces[self._in_string :: 2])
        self._in_string ^= len(pieces) % 2 == 0
        brackets = punctuation.replace(b",", b"")
        self.characters += len(text)
        self.values += len(punctuation) - len(brackets)
        self.objects += (len(pieces) + len(brackets)) // 2
        earlier = self.records
        for bracket in brackets:
            if bracket in b"[{":
                self.depth += 1
            else:
                self.depth -= 1
                self.records += self.depth == 0
        if self.records > earlier:
            self.characters = self.values = self.objects = 0

    @property
    def exceeded(self) -> str | None:
        if self.characters > MAX_RECORD_BYTES:
            return in_units(MAX_RECORD_BYTES)
        if self.values > MAX_RECORD_VALUES:
            return f"{MAX_RECORD_VALUES:,} values"
        if self.objects > MAX_RECORD_OBJECTS:
            return f"{MAX_RECORD_OBJECTS:,} texts, lists and mappings"
        return None


class _Scanner:
    """Keeps the unread part of the last block of a file, and the number of the line at which it starts."""

    def __init__(self, file: IO[str], path: Path, max_bytes: int) -> None:
        self._file, self._path, self._decode = file, path, json.JSONDecoder().raw_decode
        self._text, self._at, self._characters = "", 0, 0
        self.line, self._max_bytes = 1, max_bytes

    def peek(self) -> str:
        """Skips white space, and returns the next character, which is empty at the end of the file."""
        if (character := self._text[self._at : self._at + 1]).strip():
            return character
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
        """Reads to the end of the record that the unread text starts, or one block if there is none."""
        blocks, outline = [self._text[self._at :]], _Outline()
        outline.add(blocks[0])
        while not outline.records and (block := self._file.read(_READ_CHARACTERS)):
            if outline.exceeded:
                raise self.refusal(f"this record holds more than {outline.exceeded}, which is the limit")
            blocks.append(block)
            if not blocks[0]:
                break
            outline.add(block)
        if len(blocks) == 1:
            return False
        self._text, self._at = "".join(blocks), 0
        self._characters += len(self._text) - len(blocks[0])
        if self._characters > self._max_bytes:
            raise too_large(self._path, in_units(self._max_bytes))
        if any(not block.isascii() and _UNDECODED.search(block) for block in blocks[1:]):
            self._move_to(next(_UNDECODED.finditer(self._text)).start())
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
