"""Whether a point's row counts. Only a valid row can win, meet a limit, pass a gate or be exported."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from sweep.core.errors import Status

AnyRow = TypeVar("AnyRow", bound=Mapping[str, Any])

REPLY_COLUMNS = ["status", "token_source", "max_tokens", "output_tokens"]  # what `short_replies` reads
MAX_SHORTFALL = 0.05  # of the output tokens that were asked for
MIN_COMPUTED = 0.9  # of the prompt tokens that no earlier request of the point had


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


def short_replies(requests: Iterable[Mapping[str, Any]]) -> list[Flaw]:
    """Finds whether the replies ended early, though the requests had `ignore_eos`."""
    replies = [request for request in requests if request["status"] == "ok" and request["max_tokens"]]
    counted = [reply for reply in replies if reply["token_source"] == "server"]
    asked = sum(reply["max_tokens"] for reply in replies)
    missing = sum(max(reply["max_tokens"] - reply["output_tokens"], 0) for reply in counted)
    if missing <= MAX_SHORTFALL * asked:
        return []
    reason = (
        f"The replies were {missing / asked:.0%} shorter than was asked for, so the server does "
        "not obey ignore_eos. To measure replies that end by themselves, add load.ignore_eos=false."
    )
    return [Flaw(reason)]


def valid_rows(points: Iterable[AnyRow]) -> list[AnyRow]:
    return [row for row in points if row["valid"]]


def is_spoiled(point: Mapping[str, Any]) -> bool:
    """Whether a point ran to its end and has figures, which do not count."""
    return point["status"] == Status.OK and not point["valid"]
