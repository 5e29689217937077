"""Makes two runs comparable although they differ in GPU type, engine or model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sweep.analysis.names import layout_name
from sweep.analysis.rows import distinct, grouped, load_level, method_of
from sweep.core.errors import UsageError
from sweep.store.results import Results

ACROSS = ("hardware", "engine", "model")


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
