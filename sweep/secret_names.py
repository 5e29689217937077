"""Decides whether a flag, a variable or a JSON key holds a secret."""

import re
from functools import lru_cache

# Both patterns are matched with the end of a name that has been written as `_lower_case_words`.
_SECRET = re.compile(
    r"""(_(token|key|credentials?|authorization|authentication|cookie|jwt|signature)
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
_CAMEL_CASE_JOINT = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_SWITCHES = {"0", "1", "true", "false"}


def is_secret(name: str, value: object = "") -> bool:
    """`HF_TOKEN`, `PGPASSWORD` and `apiToken` are secret. `FP8_PER_TOKEN` is not, and nor is any 0 or 1."""
    return _names_a_secret(name) and str(value).lower() not in _SWITCHES


@lru_cache(maxsize=4096)
def _names_a_secret(name: str) -> bool:
    spellings = [_as_words(name), _as_words(_CAMEL_CASE_JOINT.sub("_", name))]
    return any(map(_SECRET.search, spellings)) and not any(map(_ORDINARY.search, spellings))


def _as_words(name: str) -> str:
    return "".join(f"_{word}" for word in re.findall(r"[a-z0-9]+", name.lower()))
