"""The headline figures of every point, with the arms side by side."""

from collections.abc import Mapping, Sequence

from sweep.report.document import LONGEST_OPEN_TABLE, Figure, Section, Table
from sweep.report.figures import HEADLINE, figure, measured, title_of
from sweep.report.names import Names, joined, load_name, workload_name
from sweep.report.rows import average, distinct, failed_checks, grouped, in_grid_order, succeeded
from sweep.store.files import Row

FAILED_CHECKS = "⚠ failed checks"


def speed_section(sides: Mapping[str, Sequence[Row]], names: Names) -> Section:
    """`sides` holds the points of each arm, or of each run."""
    points = in_grid_order(row for rows in sides.values() for row in rows)
    columns = measured(HEADLINE, succeeded(points))
    cells = grouped(points, lambda row: row["cell_id"])
    cells_by_side = {side: grouped(rows, lambda row: row["cell_id"]) for side, rows in sides.items()}
    repeated = any(row["repeat"] for row in points)

    def record(rows: list[Row]) -> dict[str, str | None]:
        by_side = {side: found.get(rows[0]["cell_id"], []) for side, found in cells_by_side.items()}
        good = [succeeded(side) for side in by_side.values()]
        return {
            "Server": names.server(rows, card=False),
            "Load": load_name(rows[0]),
            **{title_of(name): _side_by_side([figure(average(s, name)) for s in good]) for name in columns},
            "Repeats": _side_by_side([str(len(side)) for side in good]) if repeated else None,
            "Note": _note(by_side),
        }

    tables = [
        Table.of(title, [record(rows) for rows in group], folded=len(cells) > LONGEST_OPEN_TABLE)
        for title, group in grouped(cells.values(), lambda rows: workload_and_card(rows[0])).items()
    ]
    notes = (
        [f"Each cell reads {' / '.join(sides)}. These figures carry no verdict."] if len(sides) > 1 else []
    )
    if repeated:
        notes.append("Figures are geometric means over the repeats that succeeded.")
    return Section("Speed", notes, tables)


def workload_and_card(row: Row) -> str:
    return joined(workload_name(row), row["hardware"])


def _side_by_side(figures: Sequence[str]) -> Figure:
    return Figure(" / ".join(figures))


def _note(by_side: Mapping[str, Sequence[Row]]) -> str:
    notes = []
    for side, rows in by_side.items():
        marks = distinct(row["status"] for row in rows if row["status"] != "ok")
        marks += [FAILED_CHECKS] * failed_checks(rows) + ["see warnings"] * any(
            row["warnings"] for row in rows
        )
        if marks:
            notes.append((f"{side}: " if len(by_side) > 1 else "") + ", ".join(marks))
    return "; ".join(notes)
