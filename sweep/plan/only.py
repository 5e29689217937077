"""Narrows a plan to the points that `+only.COLUMN=VALUE` names."""

from typing import Any

from sweep.config.library import spelt
from sweep.core.errors import UsageError, suggest
from sweep.engines.base import as_word
from sweep.plan.evals import PendingPoint


def filtered(grid: list[PendingPoint], only: dict[str, tuple[Any, ...]]) -> list[PendingPoint]:
    for name, wanted in only.items():
        if name not in (columns := _columns(grid[0])):
            raise UsageError(f"only.{name}: a point has no such column. {suggest(name, columns)}")
        values = [_words(_columns(each)[name]) for each in grid]
        known = set().union(*values)
        words = {spelt(word, known) for word in _words(list(wanted))}
        grid = [each for each, value in zip(grid, values, strict=True) if value & words or _lacks(each, name)]
        if not known & words:
            found = ", ".join(sorted(known)[:12])
            raise UsageError(f"only.{name}={','.join(sorted(words))} matches no point. Choose from: {found}.")
    return grid


def _lacks(pending: PendingPoint, name: str) -> bool:
    """Choosing a value of an axis leaves in the servers that it does not apply to, such as a baseline."""
    return name.startswith("axes.") and name.removeprefix("axes.") not in dict(pending.point.axes)


def _columns(pending: PendingPoint) -> dict[str, Any]:
    columns = pending.point.columns()
    del columns["axes"]
    axes = {f"axes.{name}": value for name, value in pending.cell.combination.shown}
    return columns | axes | {"arm": columns["arms"]}


def _words(value: Any) -> set[str]:
    items = value if isinstance(value, list) else [value]
    return {as_word(item).removesuffix(".0") for item in items}
