"""Small questions about rows that several conclusions and reports ask."""

import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache
from statistics import fmean, geometric_mean
from typing import Any, TypeVar

from sweep.analysis.validity import valid_rows
from sweep.columns import PointRow, ServerRow
from sweep.columns.meaning import metric_of
from sweep.core.errors import Status

Row = Mapping[str, Any]  # planned or saved, so a column may be missing
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
AnyRow = TypeVar("AnyRow", bound=ServerRow)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def distinct(items: Iterable[Key | None]) -> list[Key]:
    """In order of first appearance, without nulls and empty text."""
    return [item for item in dict.fromkeys(items) if item is not None and item != ""]


def succeeded(rows: Iterable[AnyRow]) -> list[AnyRow]:
    return [row for row in rows if row["status"] == Status.OK]


def failed(rows: Iterable[AnyRow]) -> list[AnyRow]:
    return [row for row in rows if row["status"] != Status.OK]


def rows_to_show(repeats: Sequence[PointRow]) -> list[PointRow]:
    """The valid repeats of a point. If it has none, those that have figures, which must then be marked."""
    return valid_rows(repeats) or succeeded(repeats)


def passed_eval(row: Mapping[str, Any]) -> bool:
    """An eval with no pass mark is `ok` at any score, and so says nothing for its server."""
    return bool(row["status"] == Status.OK and row["has_pass_mark"])


def failed_an_eval(*points: PointRow) -> bool:
    """Whether any of these points' servers did. A null means that no eval ran, which is not a failure."""
    return any(row.get("checks_passed") is False for row in points)


def played_sessions(point: PointRow) -> bool:
    return bool(point.get("sessions_played"))


def metric_values(rows: Iterable[PointRow], metric: str) -> list[float]:
    return [number for row in rows if (number := metric_of(row, metric)) is not None]


def or_whole_server(metric: str, rows: Sequence[PointRow]) -> str:
    """A CPU or an endpoint has no throughput per GPU, so the whole server's takes its place."""
    return metric if metric_values(rows, metric) else metric.removesuffix("_per_gpu")


def average(rows: Iterable[PointRow], metric: str) -> float | None:
    return mean_of(metric_values(rows, metric))


def mean_of(values: Sequence[float]) -> float | None:
    """The geometric mean, so that the ratio of two averages is the change that a verdict tests.

    If any value is zero or negative, it is the arithmetic mean.
    """
    if len(values) <= 1:
        return values[0] if values else None
    return geometric_mean(values) if min(values) > 0 else fmean(values)


def method_of(row: PointRow) -> str:
    """How a point departs from a closed loop of a fixed count, such as `open loop, steady`.

    Points that differ in this are never part of one curve, ranking or comparison.
    """
    departures = {"open loop": is_open_loop(row), "steady": row.get("measure") == "steady"}
    return ", ".join(name for name, holds in departures.items() if holds)


def is_open_loop(row: PointRow) -> bool:
    return bool(row["request_rate"] or speed_of(row))


def speed_of(row: Row) -> float | None:
    """The speed of a trace that was sent at its own pace."""
    return _trace_speed(row.get("load") or "{}")


@cache
def _trace_speed(load: str) -> float | None:
    speed: float | None = json.loads(load).get("trace_speed")
    return speed


def cap_of(row: PointRow) -> int | None:
    """The most requests that an open loop may have in flight, if it has such a cap."""
    return row["concurrency"] if row["request_rate"] and not row.get("search") else None


def curve_of(row: PointRow) -> tuple[str, str, int | None]:
    """A `series_id` alone would join closed and open loops, steady and fixed-count points, and all caps."""
    return row["series_id"], method_of(row), cap_of(row)


def line_of(row: PointRow) -> tuple[object, ...]:
    """Equal for the points of one server along one curve. Two rows of a grid may share a curve, not flags."""
    return curve_of(row), row["recipe_family_id"] or row["grid_row"], row["arm"], run_of(row)


def search_of(row: Any) -> tuple[object, ...]:
    """Equal for the steps of one search. A server may have one of its users and another of its rate."""
    return row["server_id"], curve_of(row)


def run_of(row: ServerRow) -> str:
    """The name of the row's run in a report of several runs. Otherwise it is empty."""
    return str(row.get("run", ""))


def load_level(row: Row) -> tuple[float, float]:
    """Sorts the points of a series from the lightest load to the heaviest."""
    return row["concurrency"] or 0, row["request_rate"] or speed_of(row) or 0


def searched_level(row: Row) -> tuple[str, float]:
    """The key that the row's search varied, and its value in this row."""
    levels = {"load.speed": speed_of(row)} | {key: row[key] for key in ("concurrency", "request_rate")}
    return next((key, level) for key, level in levels.items() if level)


def in_grid_order(points: Iterable[PointRow]) -> list[PointRow]:
    series = grouped(points, curve_of).values()
    return [row for rows in series for row in sorted(rows, key=lambda row: (load_level(row), row["repeat"]))]


def newest_of_each_curve(points: Sequence[PointRow]) -> list[PointRow]:
    """Of the rows of several runs, newest first, those from the newest run that has their curve."""
    runs: dict[object, str] = {}
    return [row for row in points if runs.setdefault((curve_of(row), row["arm"]), run_of(row)) == run_of(row)]


def gpus_of(row: Row) -> tuple[str | None, frozenset[str]] | None:
    """Where a point ran. An eval's score is taken not to depend on that."""
    return None if "eval" in row else (row["node"], frozenset(row["gpu_ids"] or ()))
