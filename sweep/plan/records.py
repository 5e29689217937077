"""Checks a record from a user's file against its type, and says in plain words what is wrong."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, overload

import msgspec

from sweep.core.errors import UsageError

T = TypeVar("T")
_TYPES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}
_TYPES |= {"array": "a list", "object": "a mapping", "|": "or"}
_PHRASES = {"Object missing required field": "lacks the key", "Object contains unknown field": "cannot have"}


@contextmanager
def refusing_at(path: Path, place: str) -> Iterator[None]:
    """Turns what is wrong with one record into a refusal that names it."""
    try:
        yield
    except UnicodeEncodeError:  # JSON can escape half of a surrogate pair, which no tokenizer accepts
        raise UsageError(f"{path}, {place}: its text has half of a Unicode character.") from None
    except ValueError as error:
        raise UsageError(f"{path}, {place}: {error}.") from None
    except RecursionError:
        raise UsageError(f"{path}, {place}: this is nested too deeply.") from None


@overload
def convert(record: Any, kind: type[T], name: str = "it") -> T: ...
@overload
def convert(record: Any, kind: Any, name: str = "it") -> Any: ...
def convert(record: Any, kind: Any, name: str = "it") -> Any:
    """Raises ValueError with a phrase such as "max_tokens should be a whole number, not text".

    `name` is what to call the record as a whole.
    """
    try:
        return msgspec.convert(record, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).replace("`", "").partition(" - at $")
    if problem.startswith("Expected "):
        words = problem.removeprefix("Expected ").replace(" | null", "").replace(", got", ", not")
        problem = "should be " + re.sub(r"\w+|\|", lambda word: _TYPES.get(word[0], word[0]), words)
    for theirs, ours in _PHRASES.items():
        problem = problem.replace(theirs, ours)
    raise ValueError(f"{place[1:] if place.startswith('.') else name + place} {problem}")
