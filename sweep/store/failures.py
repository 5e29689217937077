"""Which rows count as failures. The terminal, the reports and the exit status all ask here."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from sweep.metrics import fault_of
from sweep.status import Fault, Status

AnyRow = TypeVar("AnyRow", bound=Mapping[str, Any])


def failures_among(rows: Collection[AnyRow]) -> list[AnyRow]:
    """A search is meant to overload its server, so such a point is no failure if a lighter one worked."""
    lightest: dict[object, int] = {}
    for row in rows:
        if row.get("search") and row["status"] == Status.OK:
            lightest[_search(row)] = min(row["concurrency"], lightest.get(_search(row), row["concurrency"]))

    def is_overload(row: AnyRow) -> bool:
        began = row.get("search") and row.get("started_at") and _search(row) in lightest
        return bool(began and fault_of(row) is Fault.RECIPE and row["concurrency"] > lightest[_search(row)])

    return [row for row in rows if row["status"] != Status.OK and not is_overload(row)]


def _search(row: Mapping[str, Any]) -> tuple[str, str]:
    return row["server_id"], row["series_id"]
