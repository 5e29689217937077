"""Failures, invalid points and warnings, with their causes. Rows with one cause and one log share a line."""

import glob
from collections.abc import Sequence
from pathlib import Path

from sweep.analysis.divergence import has_logprobs
from sweep.analysis.kv_cache import waited_for_cache
from sweep.analysis.limits import failures_among, overload
from sweep.analysis.names import Names, load_name, workload_name
from sweep.analysis.rows import distinct, failed, failed_an_eval, grouped, passed_eval, run_of, succeeded
from sweep.analysis.validity import is_spoiled
from sweep.columns import BootRow, EvalRow, PointRow, ServerRow
from sweep.core.redact import hide_text
from sweep.core.words import counted, some
from sweep.report.document import Alert, Code, Record, ReportSection, Table
from sweep.report.formatting import warned
from sweep.store.results import Results

_MAX_CAUSE_LENGTH = 600
_AnyRow = PointRow | EvalRow | BootRow


def problems_section(results: Results, names: Names, title: str = "Failures and warnings") -> ReportSection:
    def where(rows: Sequence[_AnyRow]) -> Record:
        runs, subjects = distinct(map(run_of, rows)), distinct(map(_subject, rows))
        return {"Run": some(runs), "Server": names.server_and_arm(rows), "What": some(subjects)}

    def by_cause(title: str, rows: Sequence[_AnyRow]) -> Table:
        causes = grouped(rows, lambda row: (row["recipe_id"], row["status"], row["error"], row["log"]))
        records = [
            {
                **where(alike),
                "Status": Code(status),
                "Cause": error and Code(_shortened(hide_text(error))),
                "Log": log and Code(" ".join(_logs(results.directory, log))),
            }
            for (_, status, error, log), alike in causes.items()
        ]
        return Table.of(title, records, about=list(causes.values()))

    broken: list[_AnyRow] = [*failed(results.points), *failed(results.evals)]
    explained = {row["boot_id"] for row in broken}
    broken += [boot for boot in failed(results.boots) if boot["boot_id"] not in explained]
    failures = failed(failures_among([*succeeded(results.points), *broken]))
    counted_as_failed = {row["row_id"] for row in failures}
    overloads = [row for row in broken if row["row_id"] not in counted_as_failed]
    pairs = [(warning, row) for row in results.points for warning in row["warnings"] or ()]
    groups = grouped(pairs, lambda item: (item[0], item[1]["recipe_id"]))
    about = {key: [row for _, row in group] for key, group in groups.items()}
    warnings = [{**where(rows), "Warning": _shortened(warning)} for (warning, _), rows in about.items()]
    spoiled = grouped(
        filter(is_spoiled, results.points), lambda row: (row["invalid_reason"], row["recipe_id"])
    )
    reasons = [{**where(rows), "Reason": hide_text(reason or "")} for (reason, _), rows in spoiled.items()]
    tables = [
        by_cause("Failures", failures),
        Table.of("Points that are not valid", reasons, about=list(spoiled.values())),
        by_cause("Overloads that a search found", overloads),
        Table.of("Warnings", warnings, about=list(about.values())),
    ]
    return ReportSection(title, tables=tables)


def _logs(directory: Path, log: str) -> list[str]:
    """A server with several workers has a log for each, and the cause may be in any of them."""
    path = Path(log)
    others = sorted((directory / path.parent).glob(f"{glob.escape(path.stem)}.*.log"))
    return [log, *(str(path.with_name(other.name)) for other in others)]


def _subject(row: _AnyRow) -> str:
    if "point_id" in row:
        return f"{workload_name(row)} {load_name(row)}"
    return row["eval"] if "eval" in row else f"boot on {row['node']}"


def _shortened(text: str) -> str:
    """Cuts out the middle of a long text, since the cause is usually at its start or its end."""
    half = _MAX_CAUSE_LENGTH // 2
    return text if len(text) <= _MAX_CAUSE_LENGTH else f"{text[:half]} … {text[-half:]}"


def progress_lines(results: Results) -> list[str]:
    run, points = results.run, results.points
    counts = [_count(points, "point", "measured"), _count(results.evals, "eval", "passed")]
    if profiles := succeeded(results.profiled):
        counts.append(f"{counted(len(profiles), 'point')} profiled.")
    lines = [" ".join(filter(None, counts)) or "Nothing has been measured."]
    if spoiled := sum(map(is_spoiled, points)):
        lines.append(
            Alert(
                f"Not valid: {counted(spoiled, 'point')}. Such a point wins nothing, meets no limit and is "
                "on no frontier. Remove the cause, and the same command measures it again."
            )
        )
    if run.unfinished_points or run.unfinished_checks:
        left = f"{counted(run.unfinished_points, 'point')} and {counted(run.unfinished_checks, 'eval')}"
        lines.append(Alert(f"Unfinished: {left} have yet to run. Run the same command to resume."))
    if marked := sum(map(failed_an_eval, points)):
        lines.append(
            Alert(f"A server failed an eval, so the frontier leaves out {counted(marked, 'point')}.")
        )
    if overloaded := sum(overload(row) is not None for row in points):
        where = counted(overloaded, "point")
        lines.append(Alert(f"Overloaded: at {where}, the server served fewer requests than it was offered."))
    if queued := sum(map(waited_for_cache, points)):
        where = counted(queued, "point")
        lines.append(Alert(f"At {where}, requests queued for the KV cache, which adds to their latency."))
    if doubtful := sum(map(warned, points)):
        lines.append(Alert(f"There are warnings on {counted(doubtful, 'point')}."))
    return lines


def _count(rows: Sequence[ServerRow], noun: str, verb: str) -> str:
    spoiled = sum(is_spoiled(row) for row in rows if "point_id" in row)
    unjudged = sum(not passed_eval(row) for row in succeeded(rows) if "eval" in row)
    stored = sum(map(has_logprobs, succeeded(rows)))
    good, bad = len(succeeded(rows)) - spoiled - unjudged, len(failed(failures_among(rows)))
    others = {
        "not valid": spoiled,
        "scored with no floor to pass": unjudged - stored,
        "stored log-probabilities": stored,
        "failed": bad,
        "overloaded the server in a search": len(failed(rows)) - bad,
    }
    parts = [f"{counted(good, noun)} {verb}", *(f"{n:,} {what}" for what, n in others.items() if n)]
    return f"{', '.join(parts)}." if rows else ""
