"""The types of the config keys that add to every request: `load.body`, `load.headers` and images."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BeforeValidator, Field

from sweep.config.formula import Typed
from sweep.config.library import Loader
from sweep.core.fields import Positive

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_OUR_HEADERS = ("content-length", "transfer-encoding", "accept-encoding")
_COUNTS = ("n", "max_tokens", "max_completion_tokens")


def _parsed(value: Any) -> Any:
    """Reads text from the command line as JSON or, like `[a,b]`, as YAML. Any other text stays as it is."""
    if isinstance(value, dict):
        return {key: _parsed(item) for key, item in value.items()}
    if not isinstance(value, Typed):
        return value
    with suppress(json.JSONDecodeError, RecursionError):
        return json.loads(value.lower() if value in ("True", "False") else value)
    if not value.startswith(("[", "{")):
        return str(value)
    if ":" not in value:  # a secret in a YAML mapping could not be hidden in the stored command
        with suppress(yaml.YAMLError, RecursionError):
            return yaml.load(str(value), Loader)
    raise ValueError('should be valid JSON, as in {"a": 1}. To send it as text, put it in double quotes')


def _body(value: Any) -> Any:
    if isinstance(body := _parsed(value), dict):
        if body.keys() & {"prompt", "messages"} or body.get("stream", True) is not True:
            raise ValueError("cannot set prompt, messages or stream, because the measurement depends on them")
        for key in _COUNTS:
            if (count := body.get(key)) is not None and not (type(count) is int and count > 0):
                raise ValueError(f"{key} should be a whole number above 0")
    return body


def _header_name(name: str) -> str:
    if not _HEADER_NAME.fullmatch(name) or name.lower() in _OUR_HEADERS:
        raise ValueError(f"cannot have a header named '{name.partition(':')[0]}'")
    return name


def _headers(value: Any) -> Any:
    headers = (
        _parsed(Typed(value)) if isinstance(value, str) else value
    )  # best.yaml reads them from a variable
    if not isinstance(headers, dict):
        return headers
    checked = {}
    for name, given in headers.items():
        text = (json.dumps(given) if isinstance(given, bool | dict | list) else str(given)).strip()
        _header_name(str(name))
        if not (text.isascii() and text.isprintable()):
            raise ValueError(f"{name} should have only printable ASCII characters")
        checked[name] = None if given is None else text
    return checked


def _size(value: Any) -> Any:
    sides = re.split(r"\s*[xX*\u00d7]\s*", value) if isinstance(value, str) else value
    if not (isinstance(sides, list | tuple) and len(sides) == 2):
        raise ValueError("should be WIDTHxHEIGHT in pixels, such as 1280x720")
    return sides


_Pixels = Annotated[Positive, Field(le=8192)]
Body = Annotated[dict[str, Any], BeforeValidator(_body)]
HeaderName = Annotated[str, AfterValidator(_header_name)]
Headers = Annotated[dict[str, str | None], BeforeValidator(_headers)]
ImageSize = Annotated[tuple[_Pixels, _Pixels], BeforeValidator(_size)]
