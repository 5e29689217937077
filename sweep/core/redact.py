"""Decides what is a secret, and keeps it out of everything that is shown or stored."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

HIDDEN = "<hidden>"

# Finds the start of each value within a longer one, as in `env HF_TOKEN=x vllm serve --api-key y`.
_SETTING = re.compile(
    r"""(?<![\w.-])(?:(?P<variable>[\w.-]+(?:\[\])?)=(?:bearer\ |basic\ )?
                     |(?P<flag>--[\w.-]+(?:\[\])?)\ +(?!-)
                     |[\w.-]*(?P<header>authorization):\ \w+\ )""",
    re.IGNORECASE | re.VERBOSE,
)
_URL_LOGIN = re.compile(r"(?<=://)(?!(?<=(?<!\+)ssh://)git@)[^/@\s]+(?=@)")  # ssh://git@ is no secret

# A mapping may be JSON, YAML or Hydra's own, and JSON inside a string has backslashes before its quotes.
_KEY = re.compile(
    r"""(?:(?P<quote>\\{0,7}["'])(?P<quoted>[^\s"'\\]+)(?P=quote)
          |(?<=[{,])(?<!\$\{)\s*(?P<bare>[^\s"'\\{}\[\],:]+))\s*:\s*""",
    re.VERBOSE,
)
_OPENING = re.compile(r"""["']?\{""")
_QUOTED = r"""
     "(?P<double>(?:[^"\\]|\\.)*+)"?
    |'(?P<single>(?:[^'\\]|\\.|'')*+)'?
    |(?P<escape>\\{1,7}["'])(?P<escaped>.*?)(?:(?P=escape)|$)"""
_BARE = r"""(?P<bare>(?![\s{\[])(?:\$\{[^}]*\}|\\.|[^,}\]\n])++)"""
_LIST = r"""(?P<list>\[(?:"(?:[^"\\]|\\.)*+"|'[^']*+'|\$\{[^}]*\}|[^\[\]{}])++(?:\]|$))"""
_SETTINGS_VALUE = re.compile(rf"""{_QUOTED}|(?P<word>[^\s"']+)""", re.VERBOSE)
_KEYS_VALUE = re.compile(f"{_QUOTED}|{_LIST}|{_BARE}", re.VERBOSE)
_LIST_ITEM = re.compile(f"{_QUOTED}|{_BARE}", re.VERBOSE)
_FROM_THE_ENVIRONMENT = re.compile(r"(\w+ )?\$\{oc\.env:\w+\}")

# Replacing a shorter value wherever it occurs would garble logs.
_SHORTEST_SCRUBBED = 6
# Both patterns are matched with the end of a name that has been written as `_lower_case_words`.
_SECRET = re.compile(
    r"""(_(token|key|credentials?|creds|authorization|authentication|cookie|jwt|signature)
        |password|passwd|passphrase|secret
        |(api|access|secret|private)_?keys?
        |(api|auth|access|bearer|session|hf)token
        |[a-z]_pwd
        |_(db|redis|smtp|proxy|registry|user|admin)_pass
        |_(basic|proxy|http|x)_auth
        |_(github|gitlab|gh)_pat
    )(_(\d+|prod|dev|staging|value|base|b64))?$""",
    re.VERBOSE,
)
_ORDINARY = re.compile(  # a language model's tokens, and keys that open nothing
    r"""(_(per|to_first|max|min|num|bos|eos|pad|unk|sep|mask|stop|start|end|think)_token
        |_(graph|sort|partition|prompt_cache)_key
        |^_(extra|x_routing)_key
    )(_\d+)?$""",
    re.VERBOSE,
)
# The keys of this mapping are the names of headers. A row or an arm may be called `headers` too.
_HEADERS = r"(?i)(?<![\w-])(?<!grid\.)(?<!arms\.)(?<!recipe\.)(?<!workload\.)[\w-]*headers"
_HEADER = re.compile(rf"{_HEADERS}\.(.+)")
_HARMLESS_HEADER = re.compile(
    r"""accept(-language|-charset)?|user-agent|host|content-(type|language)|cache-control|pragma|connection
        |priority|(x-)?api-version|anthropic-(version|beta)|openai-beta|x-routing-key|x-data-parallel-rank""",
    re.IGNORECASE | re.VERBOSE,
)
_CREDENTIAL_HEADER = re.compile(r"auth|key|token|secret|pass|cookie|credential|signature|jwt", re.IGNORECASE)
_CAMEL_CASE_JOINT = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_SWITCHES = {"0", "1", "true", "false", "null"}


def is_secret(name: str, value: object = "") -> bool:
    """`HF_TOKEN`, `PGPASSWORD` and `apiToken` are secret. `FP8_PER_TOKEN` is not, and nor is any 0 or 1.

    A header, named as in `load.headers.X-Team`, is secret unless it is known to be harmless.
    """
    if _names_a_secret(name):
        return str(value).lower() not in _SWITCHES
    # Headers that are given as one text, as in OTEL_EXPORTER_OTLP_HEADERS=x-team=abc.
    return may_be_secret(name) and bool(re.match(r"[\[\s\"']*[\w-]+\s*[=:]", str(value)))


@lru_cache(maxsize=4096)
def may_be_secret(name: str) -> bool:
    """Whether any value under this name is a secret, or holds one because of the name."""
    return _names_a_secret(name) or name.lower().endswith(("header", "headers"))


@lru_cache(maxsize=4096)
def holds_headers(name: str) -> bool:
    return bool(re.search(f"{_HEADERS}$", name))


def is_credential(header: str, value: str) -> bool:
    """Whether a header only says who is asking. Any other may change what the server does."""
    by_scheme = value.lower().startswith(("bearer ", "basic "))
    by_name = _names_a_secret(header) or bool(_CREDENTIAL_HEADER.search(header))
    return is_secret(f"headers.{header}", value) and (by_name or by_scheme)


@lru_cache(maxsize=4096)
def _names_a_secret(name: str) -> bool:
    if header := _HEADER.search(name):
        return not _HARMLESS_HEADER.fullmatch(header[1])
    spellings = [_as_words(name), _as_words(_CAMEL_CASE_JOINT.sub("_", name))]
    return any(map(_SECRET.search, spellings)) and not any(map(_ORDINARY.search, spellings))


def _as_words(name: str) -> str:
    return "".join(f"_{word}" for word in re.findall(r"[a-z0-9]+", name.lower()))


class _Secret(NamedTuple):
    """Where a secret stands in a text."""

    start: int
    end: int
    replacement: str = HIDDEN


@lru_cache(maxsize=4096)  # the servers of a plan share most of their words
def hide_text(text: str, name: str = "") -> str:
    """Hides the logins of URLs, and the secrets that the text sets. `name` is the key that holds the text."""
    for find in _FINDERS:
        pieces, position = [], 0
        for secret in find(text, name):
            pieces += [text[position : secret.start], secret.replacement]
            position = secret.end
        text = "".join([*pieces, text[position:]])
    return text


def hide_values(value: Any, name: str = "") -> Any:
    return _hide_values(value, name, parent="")


def _hide_values(value: Any, name: str, parent: str) -> Any:
    path = f"{parent}.{name}"
    if isinstance(value, Mapping) and not holds_headers(parent):
        return {key: _hide_values(item, str(key), path) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hide_values(item, name, parent) for item in value]
    if value is None or isinstance(value, bool):
        return value
    if is_secret(f"headers.{name}" if holds_headers(parent) else name, value):
        return HIDDEN
    return hide_text(value, name) if isinstance(value, str) else value


def hide_argv(argv: Sequence[str]) -> list[str]:
    """A copy of a command with the secrets of `--flag value` and `name=value` hidden."""
    return [_hide_word(*setting) for setting in _settings_of(argv)]


@lru_cache(maxsize=4096)
def _hide_word(lead: str, name: str, value: str) -> str:
    return lead + (HIDDEN if is_secret(name, value) else hide_text(value, name))


def secrets_in(argv: Sequence[str], env: Mapping[str, str]) -> set[str]:
    """The secret values themselves, to be scrubbed from logs and error messages."""
    found = set()
    for name, value in [*((name, value) for _, name, value in _settings_of(argv)), *env.items()]:
        if is_secret(name, value):
            found.add(value)
        found |= {value[each.start : each.end] for find in _FINDERS for each in find(value, name)}
    lists = [value for value in found if value.startswith("[")]
    found |= {item[str(item.lastgroup)] for value in lists for item in _LIST_ITEM.finditer(value, 1)}
    # A server may quote a token without its "Bearer".
    found |= {value.partition(" ")[2] for value in found if re.fullmatch(r"\w+ \S+", value)}
    return {value for value in found if len(value) >= _SHORTEST_SCRUBBED and value != HIDDEN}


def scrub(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def _settings_of(argv: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Each word's leading `name=`, if it has one, the name that it gives a value to, and that value."""
    flag = ""
    for word in argv:
        name, equals, value = word.partition("=")
        if flag and not word.startswith("--") and may_be_secret(flag):
            yield "", flag, word
        elif equals and may_be_secret(name):
            yield f"{name}=", name, value
        else:
            yield "", "", word
        if word.startswith("--"):
            flag = "" if equals else word


def _in_settings(text: str, _: str) -> Iterator[_Secret]:
    position = 0
    while ("=" in text or " " in text) and (setting := _SETTING.search(text, position)):
        name, position = setting[str(setting.lastgroup)], setting.end()
        value = _SETTINGS_VALUE.match(text, position) if may_be_secret(name) else None
        if value and (content := value[str(value.lastgroup)]) and is_secret(name, content):
            yield _Secret(*value.span(str(value.lastgroup)))
            position = value.end()


def _in_urls(text: str, _: str) -> Iterator[_Secret]:
    return (_Secret(*login.span()) for login in _URL_LOGIN.finditer(text))


def _in_mappings(text: str, name: str) -> Iterator[_Secret]:
    """It does not parse the text, so it also works on one that is cut short or malformed."""
    position, among_headers, depth = 0, holds_headers(name), 0
    while ":" in text and (key := _KEY.search(text, position)):
        depth += text.count("{", position, key.start()) - text.count("}", position, key.start())
        name, position = key["quoted"] or key["bare"], key.end()
        among_headers = among_headers and depth > 0
        if among_headers:
            name = f"headers.{name}"
        elif holds_headers(name) and _OPENING.match(text, position):
            among_headers, depth = True, 0
        if may_be_secret(name) and (value := _KEYS_VALUE.match(text, position)):
            kind = str(value.lastgroup)
            content, start = value[kind].rstrip() if kind == "bare" else value[kind], value.start(kind)
            if is_secret(name, content) and not _FROM_THE_ENVIRONMENT.fullmatch(content):
                quote = key["quote"] if key["quote"] and kind in ("bare", "list") else ""  # JSON stays JSON
                yield _Secret(start, start + len(content), f"{quote}{HIDDEN}{quote}")
                position = value.end()


_FINDERS = (_in_settings, _in_urls, _in_mappings)
