"""What a report says, apart from how Markdown or HTML shows it. Every string in here is plain text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sweep.report.figures import NOT_MEASURED

LONGEST_OPEN_TABLE = 30


class Code(str):
    """A cell in a fixed-width font: a flag, a path or a line of a log."""


class Figure(str):
    """A cell that holds numbers, and so is aligned right."""


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    folded: bool

    @classmethod
    def of(cls, title: str, records: Sequence[Mapping[str, str | None]], *, folded: bool = False) -> "Table":
        """From records with the same keys. A column with nothing in it is left out."""
        names = records[0] if records else ()
        header = [name for name in names if any(row[name] not in (None, "", NOT_MEASURED) for row in records)]
        rows = [[record[name] or "" for name in header] for record in records]
        return cls(title, header, rows, folded or len(rows) > LONGEST_OPEN_TABLE)

    @property
    def numeric(self) -> list[bool]:
        return [any(isinstance(cell, Figure) for cell in column) for column in zip(*self.rows, strict=True)]


@dataclass(frozen=True)
class Section:
    title: str
    notes: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(table.rows for table in self.tables)


@dataclass(frozen=True)
class Boot:
    """Commands that share a port, and so work together."""

    title: str
    server: list[str]
    loads: list[list[str]]
    evals: list[list[str]]


@dataclass(frozen=True)
class Document:
    title: str
    simulated: bool
    summary: list[str]
    sections: list[Section]
    boots: list[Boot]
    reruns: dict[str, list[str]]  # a caption, and the command under it
