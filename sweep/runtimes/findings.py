"""What `check` reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    """Something that would make a run fail. Both fields are full sentences."""

    what: str
    remedy: str


class NoRoom(Problem):
    """The downloads do not fit on their disk."""


@dataclass(frozen=True)
class Unchecked:
    """Something that could not be checked here, and why."""

    what: str


@dataclass(frozen=True)
class Download:
    """Something that is not here yet and can be fetched into `folder`."""

    name: str
    folder: str
    size_bytes: int | None = None


Finding = Problem | Unchecked | Download
