"""Which rows count as failures. The terminal, the reports and the exit status all ask here."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from sweep.analysis.limits import Meets, check_limits
from sweep.analysis.rows import grouped
from sweep.core.status import Fault, Status

AnyRow = TypeVar("AnyRow", bound=Mapping[str, Any])


def failures_among(rows: Collection[AnyRow], limits: Mapping[str, float] | None = None) -> list[AnyRow]:
    """The rows that failed or are not valid, except a search's steps that lie beyond its answer."""
    searches = grouped((row for row in rows if row.get("search")), _search)

    def is_excused(row: AnyRow) -> bool:
        if not (row.get("search") and row.get("started_at")):
            return False
        steps = searches[_search(row)]
        lighter = [step for step in steps if step["concurrency"] < row["concurrency"]]
        if Status(row["status"]).fault is Fault.RECIPE:  # a search is meant to overload its server
            return any(step["status"] == Status.OK for step in lighter)
        if row["status"] != Status.OK or not limits:
            return False
        heavier = [step for step in steps if step["concurrency"] > row["concurrency"]]
        if any(check_limits(step, limits).answer is Meets.YES for step in heavier):
            return True
        return any(check_limits(step, limits).answer is Meets.NO for step in lighter)

    return [row for row in rows if not row.get("valid", row["status"] == Status.OK) and not is_excused(row)]


def _search(row: Mapping[str, Any]) -> tuple[str, str]:
    return row["server_id"], row["series_id"]
