"""Reads the command line's `KEY=VALUE` words.

Hydra gets only those that choose a group's option, because its grammar rejects or alters JSON, `0,1`, `1_0`
and accents, and takes seconds over a long list. The config's schema says how each other value is read.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import yaml

from sweep.config.formula import Typed, map_values
from sweep.config.library import GROUPS, MAX_DEPTH, TAG, Loader, content_of
from sweep.config.run import Config
from sweep.core.errors import UsageError
from sweep.core.fields import ConfigBlock, split_words
from sweep.core.redact import hide_argv

_WORDS = {"null": None, "true": True, "false": False}
_FROM_ENVIRONMENT = "${oc.env:"
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.|'')*'""", re.DOTALL)
_IN_BRACKETS = r"\$\{[^{}]*\}|\((?:[^()]|\([^()]*\))*\)"  # as in ${oc.env:A,1} and range(1,4)
_PLAIN_VALUE = re.compile(rf"(?:{_IN_BRACKETS}|[^,\[\]{{}}])*")
_PLAIN_KEY = re.compile(r"[^:,\[\]{}]*")


@dataclass(frozen=True)
class Override:
    path: tuple[str, ...]
    value: Any = None
    adds: bool = False  # it was written with a `+`
    removes: bool = False  # or with a `~`


def read_overrides(words: Sequence[str]) -> tuple[list[str], list[Override]]:
    """Returns the choices of options, in Hydra's grammar, and the values to put into what it composes."""
    parts = [(word, *word.lstrip("+~").partition("=")) for word in words]
    measures_endpoint = any(key == "url" and not word.startswith("~") for word, key, _, _ in parts)
    choices, overrides = [], []
    for word, key, equals, text in parts:
        key = "served_model" if key == "model" and measures_endpoint else key
        if word.startswith("~") and key not in GROUPS:
            overrides.append(Override(_place_of(key)[0], removes=True))
        elif word.startswith("~") or re.match(r"hydra[./]", key):
            choices.append(word)
        elif not (key and equals):
            raise _unreadable(word)
        elif key == "exp":
            choices.append(f"+exp={text}")
        elif key in GROUPS:
            _refuse_bare_list(key, text)
            choices.append(f"{key}={'[]' if text.lower() == 'null' else text}")
        else:
            path, kind = _place_of(key.removesuffix("[]"))
            try:
                value = (
                    list(map(Typed, split_words(text))) if key.endswith("[]") else _value(path, kind, text)
                )
            except _Unreadable:
                raise _unreadable(word) from None
            overrides.append(Override(path, value, adds=word.startswith("+")))
    return choices, overrides


def _place_of(key: str) -> tuple[tuple[str, ...], Any]:
    """The key's path and its type, or None if the schema lacks it. A flag's name may have dots in it."""
    names = key.split(".")
    kind: Any = Config
    for index, name in enumerate(names):
        if get_origin(kind) is dict:
            kind = _bare(get_args(kind)[1])
            if not _is_block(kind) and names[index - 1] != "body":
                return (*names[:index], ".".join(names[index:])), kind
        else:
            kind = _fields_of(kind).get(name) if _is_block(kind) else None
    return tuple(names), kind


def _value(path: tuple[str, ...], kind: Any, text: str) -> Any:
    if path[0] in ("axes", "only") and get_origin(kind) is tuple:
        _refuse_bare_list(".".join(path), text)
    if not text and _is_block(kind):
        return {}
    if text == "null":
        return None
    section = path[-2] if len(path) > 1 and kind is Any else None
    # A file's blocks take formulas and lists. The layers that are meant for the command line take words.
    takes_words = path[0] in ("server", "arms") or not {"prefill", "decode"}.isdisjoint(path[2:3])
    if section == "args" and takes_words:
        return _WORDS.get(text.lower(), Typed(text))
    is_request = path[0] in ("load", "grid", "workload") and not {"body", "headers"}.isdisjoint(path)
    if (section == "env" and takes_words) or is_request:
        return Typed(text)
    if path[0] == "eval" and path[2:3] == ("sampling",):  # fields of a request, where 0.6 is a number
        return _as_in_a_file(path, text)
    if kind is None:  # a key of a user's own class, whose field says whether `1.10` is a number
        kind = str
        if text.startswith(("[", "{")):
            with suppress(_Unreadable):
                return _as_in_a_file(path, text)
    if kind is str or (kind == tuple[str, ...] and not text.startswith("[")):
        if text.startswith(_FROM_ENVIRONMENT):
            return text
        return Typed(_unquoted(text) if kind is str and _QUOTED.fullmatch(text) else text)
    return _as_in_a_file(path, text)


def _as_in_a_file(path: tuple[str, ...], text: str) -> Any:
    """What a value means depends on the keys above it: under `args`, `1.10` is not 1.1."""
    node = _Parser(text).whole() if text.startswith(("[", "{")) or _QUOTED.fullmatch(text) else _scalar(text)
    keys = tuple(path[1].split(".", 2)) if path[0] == "only" and len(path) == 2 else path
    for key in reversed(keys):
        node = yaml.MappingNode(TAG + "map", [(yaml.ScalarNode(TAG + "str", key), node)])
    try:
        value = content_of(node)
    except yaml.MarkedYAMLError as error:
        raise UsageError(f"{'.'.join(path)}: {error.problem}.") from None
    for key in keys:
        value = value[key]
    return map_values(value, _with_dollars_kept)


def _with_dollars_kept(value: Any) -> Any:
    """On the command line, `${` is text unless it reads an environment variable."""
    is_text = isinstance(value, str) and "${" in value and not value.startswith(_FROM_ENVIRONMENT)
    return Typed(value) if is_text else value


class _Unreadable(Exception):
    pass


class _Parser:
    """Reads lists and mappings as Hydra, YAML or JSON writes them, so `{a:1}` is the same as `{"a": 1}`."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def whole(self) -> yaml.Node:
        node = self._node(depth=0)
        if self._text[self._at :].strip():
            raise _Unreadable
        return node

    def _node(self, depth: int) -> yaml.Node:
        if depth > MAX_DEPTH:
            raise _Unreadable
        items: list[Any] = []
        if self._take("["):
            while not self._ends("]", items):
                items.append(self._node(depth + 1))
            return yaml.SequenceNode(TAG + "seq", items)
        if self._take("{"):
            while not self._ends("}", items):
                key = self._scalar(_PLAIN_KEY)
                if not self._take(":"):
                    raise _Unreadable
                items.append((key, self._node(depth + 1)))
            return yaml.MappingNode(TAG + "map", items)
        return self._scalar(_PLAIN_VALUE)

    def _ends(self, bracket: str, items: list[Any]) -> bool:
        separated = not items or self._take(",")
        if self._take(bracket):
            return True
        if not separated:
            raise _Unreadable
        return False

    def _scalar(self, plain: re.Pattern[str]) -> yaml.Node:
        self._take("")
        quoted = _QUOTED.match(self._text, self._at)
        found = quoted or plain.match(self._text, self._at)
        if not (found and found[0]):
            raise _Unreadable
        self._at = found.end()
        return (
            yaml.ScalarNode(TAG + "str", _unquoted(found[0]), style='"')
            if quoted
            else _scalar(found[0].strip())
        )

    def _take(self, character: str) -> bool:
        while self._text[self._at : self._at + 1].isspace():
            self._at += 1
        taken = self._text.startswith(character, self._at)
        self._at += len(character) if taken else 0
        return taken


def _scalar(text: str) -> yaml.Node:
    text = text.lower() if text.lower() in _WORDS else text
    tags = (tag for tag, pattern in Loader.yaml_implicit_resolvers[None] if text and pattern.match(text))
    return yaml.ScalarNode(next(tags, TAG + "str"), text)


def _unquoted(text: str) -> str:
    if text[0] == "'":
        return re.sub(r"[\\']'", "'", text[1:-1])
    try:
        return str(json.loads(text))
    except ValueError:  # such as the \d of a pattern
        return text[1:-1].replace('\\"', '"')


def _refuse_bare_list(key: str, text: str) -> None:
    if "," in re.sub(_IN_BRACKETS, "", text) and not text.startswith(("[", "{", '"', "'")):
        raise UsageError(f"Write a list as {hide_argv([f'{key}=[{text}]'])[0]}.")


def _unreadable(word: str) -> UsageError:
    """It names only the key, because a value that cannot be read cannot be searched for secrets either."""
    key = word.lstrip("+").partition("=")[0]
    return UsageError(f"Cannot read the values of {key}. Write {key}=A, {key}=[A,B] or {key}={{NAME:A}}.")


@cache
def _fields_of(block: type[ConfigBlock]) -> dict[str, Any]:
    hints = get_type_hints(block)
    return {name: _bare(hints[name]) for name in block.model_fields}


def _bare(kind: Any) -> Any:
    """The type without its constraints, and without None."""
    return _bare(get_args(kind)[0]) if get_origin(kind) in (Annotated, Union, UnionType) else kind


def _is_block(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, ConfigBlock)
