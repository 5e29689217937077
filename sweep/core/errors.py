"""Errors that the user can act on. They are shown without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from traceback import format_exception_only

from sweep.core.status import Status


class UsageError(Exception):
    """A wrong config or call. The command exits 2."""


class Failure(Exception):
    """Something went wrong in a run. It is stored as a row's `status` and `error`."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return self.message


class OutOfMemory(Failure):
    """A boot failed, and the engine's own log puts that down to memory."""


class RunnerBug(Failure):
    """An exception in our own code. Its traceback goes into a log."""

    def __init__(self, node: str, error: BaseException, traceback: str) -> None:
        cause = format_exception_only(error)[-1].strip().splitlines()[-1]
        super().__init__(Status.RUNNER_ERROR, f"The runner hit a bug of its own on {node}. {cause}")
        self.traceback = traceback


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that follows "no such name": the nearest name, or else all of them."""
    names = sorted(set(known))
    if nearest := get_close_matches(word, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."
