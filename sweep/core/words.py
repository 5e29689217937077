"""Wording that the terminal and the reports share."""

from collections.abc import Sequence

SIMULATED = " (simulated)"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def marked(text: str, simulated: bool) -> str:
    """A line that gives a rehearsal's figures says so."""
    return text + SIMULATED if simulated else text


def some(names: Sequence[str], most: int = 6) -> str:
    """The first few of a list that may be long."""
    others = len(names) - most
    return ", ".join(names[:most]) + (f" and {others:,} more" if others > 0 else "")
