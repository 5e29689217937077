"""A report's content, which is then written as Markdown or HTML. Every string here is plain text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from sweep.columns import ServerRow
from sweep.core.words import SIMULATED
from sweep.report.charts.chart import Chart
from sweep.store.results import Results

NOT_MEASURED = "\N{EN DASH}"
MAX_OPEN_ROWS = 30  # a longer table is folded

Record = Mapping[str, str | None]  # one line of a table, by column title


class Code(str):
    """A cell in a fixed-width font: a flag, a path or a line of a log."""


class Numeric(str):
    """A cell that holds numbers, and so is aligned right."""


class Alert(str):
    """A cell or a sentence that must not be overlooked. A report puts a sign before it."""


def signed(text: str) -> str:
    return f"⚠ {text}" if isinstance(text, Alert) else text


def note_of(parts: Iterable[str | None], separator: str = "; ") -> str:
    """Joins the parts that are not empty. The whole is an alert if any of them is."""
    kept = [part for part in parts if part]
    text = separator.join(kept)
    return Alert(text) if any(isinstance(part, Alert) for part in kept) else text


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    folded: bool
    about: Sequence[Sequence[ServerRow]] = ()  # the rows behind each line, by which the page filters it

    @classmethod
    def of(
        cls,
        title: str,
        records: Sequence[Record],
        *,
        folded: bool = False,
        about: Sequence[Sequence[ServerRow]] = (),
    ) -> "Table":
        """Builds a table from records that have the same keys. Empty columns are left out."""
        names = records[0] if records else ()
        header = [name for name in names if any(row[name] not in (None, "", NOT_MEASURED) for row in records)]
        rows = [[record[name] or "" for name in header] for record in records]
        return cls(title, header, rows, folded or len(rows) > MAX_OPEN_ROWS, about)

    @property
    def numeric(self) -> list[bool]:
        return [any(isinstance(cell, Numeric) for cell in column) for column in zip(*self.rows, strict=True)]


@dataclass(frozen=True)
class ReportSection:
    """A heading with its tables. A section whose tables are all empty is not shown."""

    title: str
    notes: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(table.rows for table in self.tables)


@dataclass(frozen=True)
class BootCommands:
    """The commands of one boot. They name the same port, so they work together when pasted."""

    title: str
    server: str  # the script that starts it
    loads: list[list[str]]
    evals: list[list[str]]
    about: Sequence[ServerRow]


@dataclass(frozen=True)
class Document:
    title: str
    runs: Sequence[Results]  # whose rows it shows
    summary: list[str]
    sections: list[ReportSection]
    boots: list[BootCommands] = field(default_factory=list)
    reruns: dict[str, list[str]] = field(default_factory=dict)  # a caption, and the command under it
    winners_command: str = ""  # if the run was tuning
    opening: list[ReportSection] = field(default_factory=list)  # the answer and the failures, before all else
    notice: tuple[str, str] | None = None  # a heading and a sentence, above the summary
    mark: str = ""  # follows the titles that the page's scripts write
    commands_note: str = ""


def marked_document(document: Document, charts: Sequence[Chart] = ()) -> Document:
    """Each renderer starts with this, so that no table or chart of a rehearsal passes for a measurement.

    The charts are marked in place.
    """
    if not any(results.simulated for results in document.runs):
        return document
    for chart in charts:
        font = {"size": 44, "color": "rgba(201, 48, 44, 0.16)"}
        centre = {"xref": "paper", "yref": "paper", "x": 0.5, "y": 0.5}
        mark = {"text": "SIMULATED", "showarrow": False, "font": font, **centre}
        chart.layout["annotations"] = [mark, *chart.layout.get("annotations", ())]
        chart.layout["title"]["text"] += SIMULATED
    return replace(
        document,
        title=document.title + SIMULATED.upper(),
        notice=(
            "Simulated.",
            "A stand-in server produced these results. No real model or hardware was measured.",
        ),
        mark=SIMULATED,
        commands_note="These loads have a rehearsal's few requests, not the plan's.",
        opening=list(map(_marked_section, document.opening)),
        sections=list(map(_marked_section, document.sections)),
    )


def _marked_section(section: ReportSection) -> ReportSection:
    tables = [table for table in section.tables if table.header]
    marked = [replace(table, header=[table.header[0] + SIMULATED, *table.header[1:]]) for table in tables]
    return replace(section, tables=marked)
