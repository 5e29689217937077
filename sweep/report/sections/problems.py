"""Failures with their causes, and warnings. Rows with one cause share a line."""

from collections.abc import Sequence

from sweep.redact import hide_text
from sweep.report.document import Code, Section, Table
from sweep.report.names import Names, arm_name, joined, load_name, workload_name
from sweep.report.rows import distinct, grouped
from sweep.store.files import Row
from sweep.store.results import Results

_LONGEST_CAUSE = 600
_MOST_NAMED = 6


def problems_section(results: Results, names: Names, title: str = "Failures and warnings") -> Section:
    def where(rows: Sequence[Row]) -> dict[str, str | None]:
        arm = arm_name(rows[0]) if len(results.run.arms) > 1 else None
        return {"Server": joined(names.server(rows), arm), "What": _some(distinct(map(_subject, rows)))}

    failed = [row for row in (*results.points, *results.evals) if row["status"] != "ok"]
    explained = {row["boot_id"] for row in failed}
    failed += [boot for boot in results.boots if boot["status"] != "ok" and boot["boot_id"] not in explained]
    failures = [
        {
            **where(rows),
            "Status": Code(status),
            "Cause": error and Code(_shortened(hide_text(error))),
            "Log": rows[0]["log"] and Code(rows[0]["log"]),
        }
        for (_, status, error), rows in grouped(
            failed, lambda r: (r["recipe_id"], r["status"], r["error"])
        ).items()
    ]
    warned = [(warning, row) for row in results.points for warning in row["warnings"] or ()]
    warnings = [
        {**where([row for _, row in group]), "Warning": _shortened(warning)}
        for (warning, _), group in grouped(warned, lambda item: (item[0], item[1]["recipe_id"])).items()
    ]
    return Section(title, tables=[Table.of("Failures", failures), Table.of("Warnings", warnings)])


def _subject(row: Row) -> str:
    if "point_id" in row:
        return f"{workload_name(row)} {load_name(row)}"
    return row["eval"] if "eval" in row else f"boot on {row['node']}"


def _some(subjects: Sequence[str]) -> str:
    others = len(subjects) - _MOST_NAMED
    return ", ".join(subjects[:_MOST_NAMED]) + (f" and {others} more" if others > 0 else "")


def _shortened(text: str) -> str:
    """A log's cause tends to be at its start or its end."""
    half = _LONGEST_CAUSE // 2
    return text if len(text) <= _LONGEST_CAUSE else f"{text[:half]} … {text[-half:]}"
