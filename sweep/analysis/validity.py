"""Whether a point's row counts. Only a valid row can win, meet a limit, pass a gate or be exported."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from sweep.core.status import Status

AnyRow = TypeVar("AnyRow", bound=Mapping[str, Any])


class Flaw(NamedTuple):
    """Something that spoiled a point's figures."""

    reason: str  # a sentence
    may_pass: bool = False  # whether measuring the point again could cure it


def validity_columns(row: Mapping[str, Any], flaws: Iterable[Flaw] = ()) -> dict[str, Any]:
    """A point's `valid` and `invalid_reason`. A rehearsal's figures mean nothing, so nothing spoils them."""
    if row["status"] != Status.OK:
        return {"valid": False, "invalid_reason": f"The point failed with the status {row['status']}."}
    reason = None if row.get("simulated") else " ".join(flaw.reason for flaw in flaws) or None
    return {"valid": reason is None, "invalid_reason": reason}


def valid_rows(points: Iterable[AnyRow]) -> list[AnyRow]:
    return [row for row in points if row["valid"]]


def is_spoiled(point: Mapping[str, Any]) -> bool:
    """Whether a point ran to its end and has figures, which do not count."""
    return point["status"] == Status.OK and not point["valid"]
