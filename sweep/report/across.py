"""Compares two runs that differ in GPU type, engine or model, by their frontiers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sweep.analysis.capacity import cost_of_a_million
from sweep.analysis.frontier import dots_of, frontier, frontier_axes, height_at
from sweep.analysis.matching import of_arm
from sweep.analysis.names import Names, joined, layout_name, load_name, workload_name
from sweep.analysis.rows import distinct, grouped, load_level, method_of
from sweep.analysis.verdicts import FrontierChange
from sweep.columns import PointRow
from sweep.columns.meaning import title_of
from sweep.core.errors import UsageError
from sweep.report.document import Alert, Numeric, Record, ReportSection, Table, note_of
from sweep.report.formatting import exclusion, percent, rounded, tally_of, troubles
from sweep.store.results import Results

ACROSS = ("hardware", "engine", "model")
_METHOD = (
    "Each side is its best over all layouts and loads. A value between two measured points is read from the "
    "straight line that joins them. Nothing is given outside the range that both sides measured."
)


def aligned(a: Results, b: Results, across: Sequence[str]) -> tuple[Results, Results]:
    """The runs with new series and cell ids, which do not depend on the columns in `across`.

    A run that holds two values can be given as both A and B. The first value is then A.
    """
    in_a, in_b = (distinct(value_of(row, across) for row in (*run.points, *run.evals)) for run in (a, b))
    if a.directory.resolve() == b.directory.resolve() and len(in_a) == 2:
        in_a, in_b = in_a[:1], in_a[1:]
    what = " and ".join(across)
    for run, values in ((a, in_a), (b, in_b)):
        if len(values) != 1:
            raise UsageError(
                f"--across needs one {what} in each run, and {run.directory} has "
                f"{', '.join(values) or 'none'}. `report` draws any number of them together."
            )
    if in_a == in_b:
        raise UsageError(f"Both runs have the {what} {in_a[0]}, so leave out --across.")
    return _relabelled(a, in_a[0], across), _relabelled(b, in_b[0], across)


def value_of(row: Any, columns: Sequence[str]) -> str:
    return " ".join(row[column] for column in columns if row[column])


def _relabelled(run: Results, value: str, across: Sequence[str]) -> Results:
    def server(row: Any) -> list[object]:
        kept = [row[column] for column in ACROSS if column not in across]
        return [*kept, layout_name(row), sorted((row["axes"] or {}).items())]

    points: list[Any] = []
    own = [row for row in run.points if value_of(row, across) == value]
    curves = grouped(own, lambda row: repr([*server(row), row["workload"], row["isl"], row["osl"]]))
    for series, rows in curves.items():
        # Two rows of a grid may differ only in their flags. Their names then tell them apart.
        variants = len({(row["series_id"], method_of(row)) for row in rows}) > len(set(map(method_of, rows)))
        for row in rows:
            name = f"{series} {row['grid_row'] or row['series_id']}" if variants else series
            points.append({**row, "series_id": name, "cell_id": f"{name} {load_level(row)}"})
    evals: list[Any] = [
        {**row, "cell_id": repr([*server(row), row["concurrency"]])}
        for row in run.evals
        if value_of(row, across) == value
    ]
    return replace(run, points=points, evals=evals)


def frontiers_of(
    a: Results, b: Results, arms: Mapping[str, str], across: Sequence[str]
) -> list[FrontierChange]:
    """`arms` gives, for each arm in B, the arm in A that it is compared with."""
    kept = [column for column in ACROSS if column not in across]
    several = len({value_of(row, kept) for row in a.points + b.points}) > 1

    def title(row: PointRow) -> str:
        return joined(workload_name(row), value_of(row, kept) if several else None)

    found = []
    for arm, old in arms.items():
        before, after = (grouped(of_arm(r.points, name), title) for r, name in ((a, old), (b, arm)))
        for name in filter(after.__contains__, before):
            sides = before[name], after[name]
            axes = min(map(frontier_axes, sides))
            lines = [frontier([dot for dot in dots_of(s, *axes) if dot.y > 0]) for s in sides]
            if all(lines):
                found.append(FrontierChange(joined(name, arm if len(arms) > 1 else None), *axes, *lines))
    return found


def frontier_line(pair: FrontierChange, a: str, b: str) -> str:
    """`a` and `b` name the sides, such as h100 and h200."""
    if pair.other_work:
        return Alert(
            f"{pair.title}: {a} and {b} are not comparable, as {', '.join(pair.other_work)} differed."
        )
    if not (changes := pair.changes):
        spans = [_span(side[-1].x, side[0].x) for side in (pair.a, pair.b)]
        return f"{pair.title}: {a} ({spans[0]} tok/s/user) and {b} ({spans[1]}) do not overlap."
    low, high = (f"{1 + change:.2f}x" for change in (min(changes.values()), max(changes.values())))
    return (
        f"{pair.title}: {b} gives {low if low == high else f'{low} to {high}'} the "
        f"{title_of(pair.metric)} of {a} at equal interactivity "
        f"({_span(min(changes), max(changes))} tok/s/user)."
    )


def frontiers_section(pairs: Sequence[FrontierChange], a: Results, b: Results) -> ReportSection:
    prices = b.run.gpu_hour_price | a.run.gpu_hour_price, a.run.gpu_hour_price | b.run.gpu_hour_price
    names = [Names(side.points, side.evals) for side in (a, b)]
    tables = [
        Table.of(pair.title, [_record(pair, x, prices, names) for x in pair.changes])
        for pair in pairs
        if not pair.other_work
    ]
    left_out = {side: tally_of(map(exclusion, run.points)) for side, run in (("A", a), ("B", b))}
    notes = [f"Points of {side} left out: {reasons}." for side, reasons in left_out.items() if reasons]
    return ReportSection("At equal interactivity", [_METHOD, *notes], tables)


def _record(
    pair: FrontierChange, level: float, prices: Sequence[Mapping[str, float]], names: Sequence[Names]
) -> Record:
    sides = dict(zip("AB", (height_at(pair.a, level), height_at(pair.b, level)), strict=True))
    costs = {
        side: cost_of_a_million(price.get(dots[0].rows[0]["hardware"] or ""), height)
        for (side, (height, dots)), price in zip(sides.items(), prices, strict=True)
        if pair.metric == "output_throughput_per_gpu"
    }
    return {
        title_of(pair.interactivity): Numeric(rounded(level)),
        **{f"{title_of(pair.metric)}, {side}": Numeric(rounded(y)) for side, (y, _) in sides.items()},
        "Change": Numeric(percent(sides["B"][0] / sides["A"][0] - 1)),
        **{f"Cost, 1M output tokens, {side}": Numeric(rounded(cost)) for side, cost in costs.items()},
        **{
            f"Read from, {side}": " to ".join(joined(own.server(d.rows), load_name(d.rows[0])) for d in dots)
            for (side, (_, dots)), own in zip(sides.items(), names, strict=True)
        },
        "Note": note_of(
            distinct(note for _, dots in sides.values() for d in dots for note in troubles(d.rows))
        ),
    }


def _span(low: float, high: float) -> str:
    return rounded(low) if low == high else f"{rounded(low)} to {rounded(high)}"
