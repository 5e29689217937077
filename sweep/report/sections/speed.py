"""The headline metrics of every point, with the arms side by side."""

from collections.abc import Mapping, Sequence

from sweep.analysis.matching import place_of
from sweep.analysis.names import Names, load_name, workload_and_gpu_type
from sweep.analysis.rows import (
    SEE_WARNINGS,
    average,
    grouped,
    in_grid_order,
    succeeded,
    troubles,
    warned,
)
from sweep.columns import PointRow
from sweep.metrics import title_of
from sweep.report.document import MAX_OPEN_ROWS, Numeric, Record, ReportSection, Table
from sweep.report.formatting import HEADLINE, THIN_NOTE, any_thin, measured, shown


def speed_section(sides: Mapping[str, Sequence[PointRow]], names: Names) -> ReportSection:
    """`sides` holds the points of each arm, or of each run."""
    points = in_grid_order(row for rows in sides.values() for row in rows)
    metrics = measured(HEADLINE, succeeded(points))
    cells = grouped(points, place_of)
    cells_by_side = {side: grouped(rows, place_of) for side, rows in sides.items()}
    repeated = any(row["repeat"] for row in points)

    def record(rows: list[PointRow]) -> Record:
        by_side = {side: found.get(place_of(rows[0]), []) for side, found in cells_by_side.items()}
        good = [succeeded(side) for side in by_side.values()]
        return {
            "Server": names.server(rows, without=["hardware"]),
            "Load": load_name(rows[0]),
            **{
                title_of(name): _side_by_side([shown(average(s, name), s, name) for s in good])
                for name in metrics
            },
            "Repeats": _side_by_side([str(len(side)) for side in good]) if repeated else None,
            "Note": _note(by_side),
        }

    tables = [
        Table.of(title, [record(rows) for rows in group], folded=len(cells) > MAX_OPEN_ROWS, about=group)
        for title, group in grouped(cells.values(), lambda rows: workload_and_gpu_type(rows[0])).items()
    ]
    notes = [f"Each cell reads {' / '.join(sides)}. No verdict is implied."] if len(sides) > 1 else []
    if repeated:
        notes.append("Values are geometric means over the repeats that succeeded.")
    if any_thin(succeeded(points), *metrics):
        notes.append(THIN_NOTE)
    return ReportSection("Speed", notes, tables)


def _side_by_side(cells: Sequence[str]) -> Numeric:
    return Numeric(" / ".join(cells))


def _note(by_side: Mapping[str, Sequence[PointRow]]) -> str:
    notes = []
    for side, rows in by_side.items():
        if found := troubles(rows) + [SEE_WARNINGS] * warned(*rows):
            notes.append((f"{side}: " if len(by_side) > 1 else "") + ", ".join(found))
    return "; ".join(notes)
