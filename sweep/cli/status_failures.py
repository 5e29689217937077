"""Groups a run's failed and invalid rows by their cause."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sweep.analysis.names import Names, task_name
from sweep.core.status import Status
from sweep.store.live import FailureCause

INVALID = "invalid"  # stands for the status of a point that ran to its end, and is not valid


def failure_causes(
    rows: Iterable[Mapping[str, Any]], names: Names, hide: Callable[[str], str] = str
) -> list[FailureCause]:
    """`rows` are points, evals and boots. A boot and the rows that it failed are one cause."""
    tasks: dict[tuple[str, str | None, str, str, str | None], list[str]] = {}
    for row in rows:
        status, error = str(row["status"]), row.get("error")
        if status == Status.OK:
            status, error = INVALID, row.get("invalid_reason")
        cause = (names.boot(row), row.get("node"), status, error or "", row.get("log"))
        tasks.setdefault(cause, []).extend([task_name(row)] if "cell_id" in row else [])
    return [
        FailureCause(server, node, status, hide(error), log, named)
        for (server, node, status, error, log), named in tasks.items()
    ]
