"""Each check's score and outcome, with the arms side by side."""

from collections.abc import Mapping, Sequence

from sweep.report.document import Section, Table
from sweep.report.figures import NOT_MEASURED
from sweep.report.matching import place_of
from sweep.report.names import Names, joined
from sweep.report.rows import grouped
from sweep.store.files import Row


def accuracy_section(sides: Mapping[str, Sequence[Row]], names: Names) -> Section:
    """`sides` holds the evals of each arm, or of each run."""
    places = grouped((row for rows in sides.values() for row in rows), place_of)
    by_side = {side: {place_of(row): row for row in rows} for side, rows in sides.items()}
    records = [
        {
            "Server": names.server(rows),
            "Check": check_name(rows[0]),
            "Floor": None if rows[0]["floor"] is None else f"{rows[0]['floor']:g}",
            **{
                f"Result, {side}" if len(sides) > 1 else "Result": _outcome(found.get(place))
                for side, found in by_side.items()
            },
        }
        for place, rows in places.items()
    ]
    return Section("Accuracy", tables=[Table.of("Scores, with 95% intervals", records)])


def check_name(check: Row) -> str:
    protocol = check["protocol"] and f"{check['protocol']} protocol"
    return joined(check["eval"], protocol, check["concurrency"] and f"c={check['concurrency']}")


def _outcome(check: Row | None) -> str:
    if check is None:
        return NOT_MEASURED
    outcome = {"ok": "passed", "check_failed": "⚠ FAILED"}.get(check["status"], f"⚠ {check['status']}")
    if check["score"] is None:
        return outcome
    parts = [f"{outcome}: {check['score']:.3f}"]
    if check["score_low"] is not None:
        parts[0] += f" ({check['score_low']:.3f} to {check['score_high']:.3f})"
    if check["correct"] is not None:
        parts.append(f"{check['correct']} of {check['questions']}")
    extras = {
        "flexible_score": "flexible {:.3f}",
        "serial_score": "one at a time {:.3f}",
        "p_value": "p = {:.3g}",
    }
    parts += [text.format(check[column]) for column, text in extras.items() if check[column] is not None]
    parts += [f"{check[count]} {count}" for count in ("truncated", "unparsed", "failed") if check[count]]
    return ", ".join(parts)
