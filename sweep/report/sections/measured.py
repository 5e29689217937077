"""The tables of what was measured: speed, accuracy and sessions, and the versions that ran."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from sweep.analysis.best import frontier_axes, objective
from sweep.analysis.divergence import has_logprobs
from sweep.analysis.names import (
    Names,
    arm_name,
    commit_name,
    eval_name,
    load_name,
    ref_name,
    workload_and_gpu_type,
)
from sweep.analysis.rows import (
    average,
    distinct,
    grouped,
    in_grid_order,
    metric_values,
    passed_eval,
    played_sessions,
    rows_to_show,
    succeeded,
)
from sweep.analysis.validity import is_spoiled
from sweep.analysis.verdicts import place_of
from sweep.columns import EvalRow, PointRow, ServerRow
from sweep.columns.meaning import title_of
from sweep.core.errors import Status
from sweep.core.words import counted
from sweep.report.document import (
    MAX_OPEN_ROWS,
    NOT_MEASURED,
    Alert,
    Code,
    Numeric,
    Record,
    ReportSection,
    Table,
    note_of,
)
from sweep.report.formatting import (
    HEADLINE,
    JUDGED_NOTE,
    THIN_NOTE,
    any_thin,
    figures,
    limits_label,
    measured,
    rounded,
    share,
    troubles,
)
from sweep.report.sections.drift import own_variation_note
from sweep.store.results import Results

_OUTCOMES: dict[str, str] = {Status.OK: "passed", Status.CHECK_FAILED: Alert("FAILED")}
_DETAILS = {
    "correct": "{correct} of {questions}",
    "flexible_score": "flexible {flexible_score:.3f}",
    "serial_score": "one at a time {serial_score:.3f}",
    "p_value": "p = {p_value:.3g}",
    "kept_tokens": "start lost beyond {kept_tokens:,} tokens",
}
_MAX_SHORTFALL = 0.05
_FELL_BEHIND = Alert("far below the ideal")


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
    if has_logprobs(row) and row["status"] == Status.OK:
        return own_variation_note(row)
    if row["score"] is None:
        return outcome
    interval = "" if row["score_low"] is None else " ({score_low:.3f} to {score_high:.3f})".format_map(row)
    parts = [text.format_map(row) for column, text in _DETAILS.items() if row.get(column) is not None]
    if row["truncated"] and row["wrong"] is not None:
        parts.append(f"{row['wrong']} wrong")
    parts += [f"{row.get(count)} {count}" for count in ("truncated", "unparsed", "failed") if row.get(count)]
    parts += [f"{count} {fault}" for fault, count in dict(row["faults"] or {}).items()]
    return note_of([outcome, ", ".join([f"{row['score']:.3f}{interval}", *parts])], ": ")


def hit_rates(rows: Sequence[PointRow]) -> dict[str, float | None]:
    rates = {
        "ideal": metric_values(rows, "ideal_cache_hit_rate"),
        "measured": metric_values(rows, "prefix_cache_hit_rate"),
        "on the GPU": metric_values(rows, "gpu_cache_hit_rate"),
        "on the CPU": metric_values(rows, "cpu_cache_hit_rate"),
    }
    return {kind: fmean(values) if values else None for kind, values in rates.items()}


def sessions_section(results: Results, names: Names) -> ReportSection:
    points = [row for row in in_grid_order(succeeded(results.points)) if played_sessions(row)]
    metrics = frontier_axes(points)

    def record(repeats: list[PointRow]) -> Record:
        rows = rows_to_show(repeats)
        rates, notes = hit_rates(rows), troubles(repeats)
        ideal, measured = rates["ideal"], rates["measured"]
        if ideal is not None and measured is not None and ideal - measured > _MAX_SHORTFALL:
            notes.insert(0, _FELL_BEHIND)
        hits = {f"Hits, {kind}": Numeric(share(rate)) for kind, rate in rates.items()}
        if measured is None:
            hits["Hits, measured"] = Numeric("not measured")
        return {
            "Server": names.server(rows, without=["hardware"]),
            "Arm": names.arm(rows[0]),
            "Sessions": Numeric(rows[0]["concurrency"]),
            **{title_of(name): Numeric(rounded(average(rows, name))) for name in metrics},
            **hits,
            "Overflows": Numeric(sum(row["over_context"] or 0 for row in rows) or ""),
            "Note": note_of(notes),
        }

    tables = []
    for title, rows in grouped(points, workload_and_gpu_type).items():
        cells = list(grouped(rows, lambda row: (row["cell_id"], row["arm"])).values())
        tables.append(Table.of(title, list(map(record, cells)), about=cells))
    notes = ["Hits are shares of the input tokens. The ideal is what an unlimited cache would have reached."]
    if missing := sum(row["prefix_cache_hit_rate"] is None for row in points):
        notes.append(
            f"The hit rate was not measured at {counted(missing, 'point')}, because the server gave no "
            "usable count of its hits."
        )
    return ReportSection("Sessions", notes, tables)


def versions_section(results: Results) -> ReportSection:
    rows: list[ServerRow] = [*results.points, *results.evals]
    # A server that never came up reported no versions.
    booted = {row["recipe_id"] for row in rows if row["status"] == Status.OK}
    rows = [row for row in rows if row["status"] == Status.OK or row["recipe_id"] not in booted]
    setups = grouped(rows, lambda row: tuple(_versions(row).items()))
    records = [
        {
            "Arm": ", ".join(distinct(map(arm_name, alike))) if len(results.run.arms) > 1 else None,
            **dict(versions),
            "Nodes": ", ".join(
                sorted(distinct(node for row in alike for node in (row["node"] or "").split(",")))
            ),
        }
        for versions, alike in setups.items()
    ]
    return ReportSection("Versions and hardware", tables=[Table.of("", records, about=list(setups.values()))])


def _versions(row: ServerRow) -> Record:
    def words(*parts: str | None) -> str:
        return " ".join(distinct(parts))

    return {
        "Model": words(row["model"], row["precision"]),
        "Engine": words(row["engine"], row["engine_version"]),
        "Commit": commit_name(row),
        "Ref": ref_name(row["ref"]) if row["ref"] else None,
        "Compiled files": row["engine_kernels"],
        "Build": Code(words(row["engine_build"])),
        "Runtime": row["runtime"],
        "From": Code(words(row["image"], *(row["requirements"] or ()), row["source"])),
        "Hardware": row["gpu_name"] or row["hardware"],
        "Driver": row["driver_version"],
        "inference-sweep": row["sweep_version"],
    }
