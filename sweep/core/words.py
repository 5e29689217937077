"""Wording that the terminal and the reports share."""

from collections.abc import Sequence

SIMULATED = " (simulated)"
_MAX_SUBJECT = 72


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def marked(text: str, simulated: bool) -> str:
    """A line that gives a rehearsal's figures says so."""
    return text + SIMULATED if simulated else text


def short_hash(commit: str) -> str:
    return commit[:9]


def commit_label(commit: str, subject: str, dirty: bool = False) -> str:
    """For example `3f2a9c1d0 "Fuse the norm"`."""
    if len(subject) > _MAX_SUBJECT:
        subject = f"{subject[: _MAX_SUBJECT - 3]}..."
    label = f'{short_hash(commit)} "{subject}"'
    return f"{label} with uncommitted changes" if dirty else label


def some(names: Sequence[str], most: int = 6) -> str:
    """The first few of a list that may be long."""
    others = len(names) - most
    return ", ".join(names[:most]) + (f" and {others:,} more" if others > 0 else "")
