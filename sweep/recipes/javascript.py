"""Reads a JavaScript literal as data. Nothing is run: whatever would have to be computed becomes `CODE`."""

import re
from typing import Any

CODE = object()

_TOKEN = re.compile(
    r"""\s+ | //[^\n]* | /\*.*?(?:\*/|\Z)
      | (?P<token> "(?:[^"\\\n]|\\.)*+" | '(?:[^'\\\n]|\\.)*+' | `(?:[^`\\]|\\.)*+`
                 | (?<=\()/(?:[^/\\\n]|\\.)++/  # a regular expression, which may hold a quote or a bracket
                 | -?\d+(?:\.\d+)? | [\w$]+ | \S )""",
    re.VERBOSE | re.DOTALL,
)
_WORDS = {"true": True, "false": False, "null": None}
_ESCAPES = {"n": "\n", "t": "\t", "\n": ""}
_OPENING, _CLOSING = ("{", "[", "("), ("}", "]", ")")


def exported(text: str, name: str) -> Any:
    """The value of `export const NAME`, or None. Raises ValueError if the value is not closed."""
    start = re.search(rf"^export const {name} *=", text, re.MULTILINE)
    if not start:
        return None
    tokens = [found["token"] for found in _TOKEN.finditer(text, start.end()) if found["token"]]
    try:
        return _Reader(tokens).literal()
    except (IndexError, RecursionError):
        raise ValueError("its brackets do not match") from None


class _Reader:
    def __init__(self, tokens: list[str]) -> None:
        self._left = tokens[::-1]

    def literal(self) -> Any:
        if self._left[-1] == "(":
            return CODE
        token = self._left.pop()
        if token == "{":
            return self._object()
        if token == "[":
            return self._array()
        if re.fullmatch(r"-?\d+(\.\d+)?", token):
            return float(token) if "." in token else int(token)
        return _text(token) if _is_text(token) else _WORDS.get(token, CODE)

    def _object(self) -> dict[Any, Any]:
        """A spread, a method or a computed key gives it the key `CODE`."""
        items: dict[Any, Any] = {}
        while self._left[-1] not in _CLOSING:
            if self._left[-2] == ":":
                key, _ = self._left.pop(), self._left.pop()
                items[_text(key) if _is_text(key) else key] = self._item()
            else:
                items[CODE] = self._item()
        self._left.pop()
        return items

    def _array(self) -> list[Any]:
        items = []
        while self._left[-1] not in _CLOSING:
            items.append(self._item())
        self._left.pop()
        return items

    def _item(self) -> Any:
        """Reads up to the next comma. A literal that is only the start of an expression is `CODE`."""
        value, depth = self.literal(), 0
        while depth or self._left[-1] not in (",", *_CLOSING):
            token, value = self._left.pop(), CODE
            if token in _OPENING:
                depth += 1
            elif token in _CLOSING:
                depth -= 1
        if self._left[-1] == ",":
            self._left.pop()
        return value


def _is_text(token: str) -> bool:
    is_computed = token.startswith("`") and "${" in token
    return len(token) > 1 and token[0] in "\"'`" and not is_computed


def _text(token: str) -> str:
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), token[1:-1], flags=re.DOTALL)
