"""The headline metrics of every point, with the arms side by side."""

from collections.abc import Mapping, Sequence

from sweep.analysis.best import objective
from sweep.analysis.matching import place_of
from sweep.analysis.names import Names, load_name, workload_and_gpu_type
from sweep.analysis.rows import grouped, in_grid_order, rows_to_show, succeeded
from sweep.analysis.validity import is_spoiled
from sweep.columns import PointRow
from sweep.report.document import MAX_OPEN_ROWS, Numeric, Record, ReportSection, Table, note_of
from sweep.report.formatting import (
    HEADLINE,
    JUDGED_NOTE,
    NOT_MEASURED,
    THIN_NOTE,
    any_thin,
    figures,
    measured,
)
from sweep.report.marks import limits_label, troubles


def speed_section(
    sides: Mapping[str, Sequence[PointRow]], names: Names, limits: Mapping[str, float] | None = None
) -> ReportSection:
    """`sides` holds the points of each arm, or of each run."""
    limits, points = limits or {}, in_grid_order(row for rows in sides.values() for row in rows)
    metrics = measured([*HEADLINE, objective(points), *limits], succeeded(points))
    columns = figures(metrics, points, limits, with_burst=True)
    cells = grouped(points, place_of)
    cells_by_side = {side: grouped(rows, place_of) for side, rows in sides.items()}
    repeated = any(row["repeat"] for row in points)

    def record(rows: list[PointRow]) -> Record:
        by_side = {side: found.get(place_of(rows[0]), []) for side, found in cells_by_side.items()}
        shown = [rows_to_show(side) for side in by_side.values()]
        answers = [limits_label(side, limits) or NOT_MEASURED for side in by_side.values()]
        return {
            "Server": names.server(rows, without=["hardware"]),
            "Load": load_name(rows[0]),
            **{figure.title: _side_by_side([figure.text(side) for side in shown]) for figure in columns},
            "Within the limits": " / ".join(answers) if limits else None,
            "Repeats": _side_by_side([str(len(side)) for side in shown]) if repeated else None,
            "Note": _note(by_side),
        }

    tables = [
        Table.of(title, [record(rows) for rows in group], folded=len(cells) > MAX_OPEN_ROWS, about=group)
        for title, group in grouped(cells.values(), lambda rows: workload_and_gpu_type(rows[0])).items()
    ]
    notes = [f"Each cell reads {' / '.join(sides)}. No verdict is implied."] if len(sides) > 1 else []
    if repeated:
        notes.append("Values are geometric means over the valid repeats.")
    if any(map(is_spoiled, points)):
        notes.append("A point with no valid repeat shows its figures, but they do not count.")
    if any(figure.is_judged for figure in columns):
        notes.append(JUDGED_NOTE)
    if any_thin(succeeded(points), *metrics):
        notes.append(THIN_NOTE)
    return ReportSection("Speed", notes, tables)


def _side_by_side(cells: Sequence[str]) -> Numeric:
    return Numeric(" / ".join(cells))


def _note(by_side: Mapping[str, Sequence[PointRow]]) -> str:
    found = {side: note_of(troubles(rows), ", ") for side, rows in by_side.items()}
    if len(found) == 1:
        return note_of(found.values())
    return note_of(note_of([side, note], ": ") for side, note in found.items() if note)
