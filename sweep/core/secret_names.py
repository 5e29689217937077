"""Decides whether a flag, a variable, a key of a mapping or a header holds a secret."""

import re
from functools import lru_cache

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
