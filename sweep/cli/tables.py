"""A report's table as lines for a terminal."""

from collections.abc import Iterator

from sweep.report.document import NOT_MEASURED, Table

_MAX_ROWS = 200


def table_lines(table: Table) -> Iterator[str]:
    """The lines of an aligned table. Its titles are the report's, begun in lower case."""
    if not table.rows:
        return
    columns = []
    for title, numeric, *values in zip(table.header, table.numeric, *table.rows[:_MAX_ROWS], strict=True):
        cells = [_in_lower_case(title), *("-" if v in ("", NOT_MEASURED) else v for v in values)]
        pad, width = str.rjust if numeric else str.ljust, max(map(len, cells))
        columns.append([pad(cell, width) for cell in cells])
    yield from ("  ".join(line).rstrip() for line in zip(*columns, strict=True))
    if len(table.rows) > _MAX_ROWS:
        yield f"{len(table.rows) - _MAX_ROWS:,} more rows are in the files."
    yield ""


def _in_lower_case(title: str) -> str:
    """A name such as McNemar keeps its capitals."""
    rest = title.split()[0][1:]
    return title[0].lower() + title[1:] if rest == rest.lower() else title
