"""A `Document` as GitHub's Markdown, short enough for a pull request."""

import html
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from sweep.analysis.statistics import Verdict
from sweep.report.commands import script, shell_line
from sweep.report.document import Code, Document, marked_document, signed

MAX_CHARACTERS = 65_536  # the limit of a pull request's description on GitHub

_BLANKS = re.compile(r"[\s\x00-\x1f\x7f]+")
# An underscore inside a word is no markup, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+](?= |-)|:(?=//)|(?<=www)\.")
_NUMBERED_ITEM = re.compile(r"^(\d+)([.)] )")


@dataclass(frozen=True)
class Detail:
    compact: bool = False  # write the words that commands share only once
    max_commands: int | None = None  # limits both the servers and the commands under each
    max_rows: int | None = None  # limits both the tables in a section and the rows in each


_LEVELS_OF_DETAIL = [
    Detail(),
    Detail(compact=True),
    *(Detail(compact=True, max_commands=limit) for limit in (48, 32, 24, 16, 8, 4)),
    *(Detail(compact=True, max_commands=4, max_rows=limit) for limit in (64, 32, 16, 8, 4)),
]


def render_markdown(document: Document) -> str:
    """Leaves out more and more detail until the text fits. The text says what was left out."""
    cell = lru_cache(maxsize=None, typed=True)(_cell)  # each level of detail writes the same cells again

    def cells(row: Iterable[str]) -> str:
        return " | ".join(map(cell, row))

    templates = Environment(
        loader=PackageLoader("sweep.report"), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"text": _text, "cells": cells, "tag_text": _tag_text, "fenced": _fenced}
    templates.filters |= {"script": script, "shell_line": shell_line}
    template, document = templates.get_template("report.md.j2"), marked_document(document)
    for detail in _LEVELS_OF_DETAIL:
        if text := _text_within_limit(template.generate(document=document, detail=detail)):
            return text.rstrip() + "\n"
    return template.render(document=document, detail=_LEVELS_OF_DETAIL[-1]).rstrip() + "\n"


def _text_within_limit(pieces: Iterable[str]) -> str | None:
    text = io.StringIO()
    for piece in pieces:
        text.write(piece)
        if text.tell() >= MAX_CHARACTERS:
            return None
    return text.getvalue()


def _tag_text(text: str) -> str:
    """For the inside of an HTML block, where Markdown is not read."""
    return html.escape(_BLANKS.sub(" ", text).strip(), quote=False)


def _text(text: str) -> str:
    escaped = _MARKUP.sub(lambda mark: "\\" + mark[0], _tag_text(signed(text)))
    return _NUMBERED_ITEM.sub(r"\1\\\2", escaped).replace("|", "&#124;")


def _cell(cell: str) -> str:
    if isinstance(cell, Verdict):
        return f"**{cell}**" if cell in (Verdict.BETTER, Verdict.WORSE, Verdict.CUT_OFF) else cell
    if not isinstance(cell, Code):
        return _text(cell)
    # A code span cannot hold every character inside a table; the tag can.
    return f"<code>{_text(cell)}</code>" if re.search("[`|<>&]", cell) else f"`{_tag_text(cell)}`"


def _fenced(lines: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", lines))])
    return f"{fence}sh\n{lines}\n{fence}"
