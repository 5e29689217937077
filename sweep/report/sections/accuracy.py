"""Each eval's score and outcome, with the arms side by side."""

from collections.abc import Mapping, Sequence

from sweep.analysis.matching import place_of
from sweep.analysis.names import Names, eval_name
from sweep.analysis.rows import grouped, passed_eval
from sweep.columns import EvalRow
from sweep.core.status import Status
from sweep.report.document import Alert, ReportSection, Table, note_of
from sweep.report.formatting import NOT_MEASURED

_OUTCOMES: dict[str, str] = {Status.OK: "passed", Status.CHECK_FAILED: Alert("FAILED")}
_DETAILS = {
    "correct": "{correct} of {questions}",
    "flexible_score": "flexible {flexible_score:.3f}",
    "serial_score": "one at a time {serial_score:.3f}",
    "p_value": "p = {p_value:.3g}",
}


def accuracy_section(sides: Mapping[str, Sequence[EvalRow]], names: Names) -> ReportSection:
    """`sides` holds the evals of each arm, or of each run."""
    places = grouped((row for rows in sides.values() for row in rows), place_of)
    by_side = {side: {place_of(row): row for row in rows} for side, rows in sides.items()}
    records = [
        {
            "Server": names.server(rows),
            "Eval": eval_name(rows[0]),
            "Floor": None if rows[0]["floor"] is None else f"{rows[0]['floor']:g}",
            **{
                f"Result, {side}" if len(sides) > 1 else "Result": _outcome(found.get(place))
                for side, found in by_side.items()
            },
        }
        for place, rows in places.items()
    ]
    return ReportSection(
        "Accuracy", tables=[Table.of("Scores, with 95% intervals", records, about=list(places.values()))]
    )


def _outcome(row: EvalRow | None) -> str:
    if row is None:
        return NOT_MEASURED
    outcome = _OUTCOMES.get(row["status"], Alert(row["status"]))
    if row["status"] == Status.OK and not passed_eval(row):
        outcome = "no floor to pass"
    if row["score"] is None:
        return outcome
    interval = "" if row["score_low"] is None else " ({score_low:.3f} to {score_high:.3f})".format_map(row)
    parts = [text.format_map(row) for column, text in _DETAILS.items() if row.get(column) is not None]
    parts += [f"{row.get(count)} {count}" for count in ("truncated", "unparsed", "failed") if row.get(count)]
    return note_of([outcome, ", ".join([f"{row['score']:.3f}{interval}", *parts])], ": ")
