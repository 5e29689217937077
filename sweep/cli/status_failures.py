"""Groups a run's failed rows by their cause."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sweep.plan.labels import lengths_label, load_label, server_label
from sweep.store.live import FailureCause


def row_label(row: Mapping[str, Any]) -> str:
    """Names a point, as in `1024/1024 c8`, or an eval."""
    return str(row["eval"]) if "eval" in row else f"{lengths_label(row)} {load_label(row)}"


def failure_causes(
    rows: Iterable[Mapping[str, Any]], with_arm: bool, hide: Callable[[str], str] = str
) -> list[FailureCause]:
    """`rows` are points, evals and boots. A boot and the rows that it failed are one cause."""
    labels: dict[tuple[str, str | None, str, str, str | None], list[str]] = {}
    for row in rows:
        error = row.get("error") or ""
        cause = (server_label(row, with_arm), row.get("node"), str(row["status"]), error, row.get("log"))
        labels.setdefault(cause, []).extend([row_label(row)] if "cell_id" in row else [])
    return [
        FailureCause(server, node, status, hide(error), log, names)
        for (server, node, status, error, log), names in labels.items()
    ]
