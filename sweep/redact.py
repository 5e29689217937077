"""Keeps tokens and keys out of everything that is shown or stored."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from sweep.secret_names import is_secret as is_secret

HIDDEN = "<hidden>"

# Finds the start of each value within a longer one, as in `env HF_TOKEN=x vllm serve --api-key y`.
_SETTING = re.compile(
    r"""(?<![\w.-])(?:(?P<variable>[\w.-]+(?:\[\])?)=(?:bearer\ |basic\ )?
                     |(?P<flag>--[\w.-]+(?:\[\])?)\ +(?!-)
                     |[\w.-]*(?P<header>authorization):\ \w+\ )""",
    re.IGNORECASE | re.VERBOSE,
)
_VALUE = re.compile(r"""[^\s"']+""")
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_JSON_PAIR = re.compile(r'("([\w.-]+)"\s*:\s*")((?:[^"\\]|\\.)*)')
_JSON_SCALAR = re.compile(r'"((?:[^"\\]|\\.)*)"|(-?\d[\d.]*+)')
# A key whose value is a number, or a list of strings and numbers.
_JSON_UNQUOTED = re.compile(rf'("([\w.-]+)"\s*:\s*)(-?\d[\d.]*|\[(?:\s*(?:{_JSON_SCALAR.pattern})\s*,?)++\])')
# Replacing a shorter value wherever it occurs would garble logs.
_SHORTEST_SCRUBBED = 6


def hide_text(text: str) -> str:
    """Hides the logins of URLs, the secret keys of JSON, and secrets that are set within the text."""
    if "=" in text or " " in text:
        for value in reversed(list(_embedded_secrets(text))):
            text = text[: value.start()] + HIDDEN + text[value.end() :]
    if "@" in text:
        text = _URL_LOGIN.sub(HIDDEN, text)
    if '"' in text:
        text = _JSON_PAIR.sub(lambda pair: pair[1] + HIDDEN if is_secret(pair[2], pair[3]) else pair[0], text)
        text = _JSON_UNQUOTED.sub(
            lambda pair: f'{pair[1]}"{HIDDEN}"' if is_secret(pair[2], pair[3]) else pair[0], text
        )
    return text


def _embedded_secrets(text: str) -> Iterator[re.Match[str]]:
    position = 0
    while setting := _SETTING.search(text, position):
        name, position = setting[str(setting.lastgroup)], setting.end()
        if is_secret(name) and (value := _VALUE.match(text, position)) and is_secret(name, value[0]):
            yield value
            position = value.end()


def hide_values(value: Any, name: str = "") -> Any:
    """A copy of an environment or a config with its secrets hidden."""
    if isinstance(value, Mapping):
        return {key: hide_values(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide_values(item, name) for item in value]
    if value is None or isinstance(value, bool):
        return value
    if is_secret(name, value):
        return HIDDEN
    return hide_text(value) if isinstance(value, str) else value


def hide_argv(argv: Sequence[str]) -> list[str]:
    """A copy of a command with the secrets of `--flag value` and `name=value` hidden."""
    shown, flag = [], ""
    for word in argv:
        name, equals, value = word.partition("=")
        if flag and not word.startswith("--") and is_secret(flag, word):
            shown.append(HIDDEN)
        elif equals and is_secret(name, value):
            shown.append(f"{name}={HIDDEN}")
        else:
            shown.append(hide_text(word))
        if word.startswith("--"):
            flag = "" if equals else word
    return shown


def secrets_in(argv: Sequence[str], env: Mapping[str, str]) -> set[str]:
    """The secret values themselves, to be scrubbed from logs and error messages."""
    words = [*argv, *env.values()]
    found = {word for word, shown in zip(argv, hide_argv(argv), strict=True) if shown == HIDDEN}
    found |= {value for name, value in env.items() if is_secret(name)}
    found |= {login for word in words for login in _URL_LOGIN.findall(word)}
    found |= {value[0] for word in words for value in _embedded_secrets(word)}
    found |= {pair[3] for word in words for pair in _JSON_PAIR.finditer(word) if is_secret(pair[2])}
    unquoted = [pair[3] for word in words for pair in _JSON_UNQUOTED.finditer(word) if is_secret(pair[2])]
    found |= {text or number for value in unquoted for text, number in _JSON_SCALAR.findall(value)}
    return {value for value in found if len(value) >= _SHORTEST_SCRUBBED}


def scrub(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text
