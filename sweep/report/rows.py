"""What every part of a report asks of rows."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from sweep.store.files import Row
from sweep.store.results import Results

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def distinct(items: Iterable[Key | None]) -> list[Key]:
    """In order of first appearance, without nulls and empty text."""
    return [item for item in dict.fromkeys(items) if item is not None and item != ""]


def succeeded(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row["status"] == "ok"]


def failed_checks(rows: Iterable[Row]) -> bool:
    """Null means that no check was asked for, which is not a failure."""
    return any(row["checks_passed"] is False for row in rows)


def is_simulated(results: Results) -> bool:
    return any(row["simulated"] for row in (*results.points, *results.evals, *results.boots))


def value(row: Row, column: str) -> float | None:
    number: float | None = row.get(column)
    return number if number is not None and math.isfinite(number) else None


def average(rows: Iterable[Row], column: str) -> float | None:
    """Geometric where it can be, so that the ratio of two averages is the change that is tested."""
    values = [number for row in rows if (number := value(row, column)) is not None]
    if len(values) <= 1:
        return values[0] if values else None
    if min(values) <= 0:
        return sum(values) / len(values)
    return math.exp(sum(map(math.log, values)) / len(values))


def load_level(row: Row) -> tuple[float, float]:
    """Sorts the points of a series from the lightest load to the heaviest."""
    return row["concurrency"] or 0, row["request_rate"] or 0


def in_grid_order(points: Iterable[Row]) -> list[Row]:
    series = grouped(points, lambda row: row["series_id"]).values()
    return [row for rows in series for row in sorted(rows, key=lambda row: (load_level(row), row["repeat"]))]
