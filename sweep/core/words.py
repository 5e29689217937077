"""Wording that the terminal and the reports share."""

from collections.abc import Sequence

_MAX_NAMED = 6


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def some(names: Sequence[str]) -> str:
    """The first few of a list that may be long."""
    others = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + (f" and {others:,} more" if others > 0 else "")
