"""Decides which of a published recipe's flags and variables may enter an experiment.

A recipe is untrusted text. Settings that tune an engine are numbers and plain words, so those pass. A path,
an address, a Python name or a `$` does not, and nor does any value under a name that asks for one.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from sweep.core.redact import is_secret

_NUMBER_OR_WORD = r"(?:\d+\.\d+(?:[eE]-?\d+)?[kKmMgG]?|[\w+-]*)"
_PLAIN = re.compile(rf"{_NUMBER_OR_WORD}(?:[,:=]{_NUMBER_OR_WORD})*|</?\w+>", re.ASCII)
_SWITCH_OR_NUMBER = re.compile(r"-?\d+(\.\d+)?|true|false", re.ASCII | re.IGNORECASE)
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

_RISKY_NAME = re.compile(  # matched with a name in `lower_case_words`
    r"""path|proxy|ssl|plugin|preload|modelscope|weights_only|auto_map|logits?_processor|lora_updating|^(ld|hf_hub)_
        |(^|[_.])(cls|class|modules?|middleware|lib|library|dir|folder|files?|script|hooks?|cmd|command|executable
                 |urls?|uri|endpoints?|host|addr|address|ip|port|ifname|uds
                 |revision|trust|insecure|allowed|visible|usage_stats|track|target)($|[_.])
        |_(nvcc|cxx|compiler|launcher|cflags|cudaflags|ldflags)$  # what builds kernels as the engine runs""",
    re.VERBOSE,
)
# Both engines also take any unambiguous start of a flag's name, so those of these are refused too.
_RISKY_FLAGS = (
    *("config", "tokenizer", "model", "host", "port", "revision", "code-revision", "tokenizer-revision"),
    *("api-key", "hf-token", "tool-server", "trust-remote-code", "enable-custom-logit-processor"),
    *("custom-weight-loader", "middleware", "worker-cls", "scheduler-cls", "otlp-traces-endpoint"),
)
# Only the variables of the engines and of their libraries may hold words. Any other may hold a number.
_ENGINE_VARIABLE = re.compile(
    r"(VLLM|SGL(ANG)?|[NR]CCL|(PY)?TORCH\w*|CUDA|HIP|HSA|ROCM|AITER|FLASH\w*|NVSHMEM|UCX|DG|DEEPEP|OMP)_"
)

_DRAFT = "downloads and loads the draft model {}"
_PLUGIN = "runs the Python file {}, which you must fetch and name by its full path"
# What models need although it is not plain: the values that pass, and what the user is told about them.
_EXCEPTIONS = {
    "trust-remote-code": ("True", "runs any Python code that comes with the checkpoint or its draft model"),
    "speculative-config.model": (HUB_NAME.pattern, _DRAFT),
    "speculative-draft-model-path": (HUB_NAME.pattern, _DRAFT),
    "reasoning-parser-plugin": (r"\w+\.py", _PLUGIN),
    "tool-parser-plugin": (r"\w+\.py", _PLUGIN),
    "tool-call-parser-plugin": (r"\w+\.py", _PLUGIN),
    "chat-template": (r"examples/\w[\w.-]*\.jinja", "reads {} from the engine's image or working directory"),
    "logits-processors": (r"vllm(\.\w+)+:\w+", None),
    "served-model-name": (r"\w[\w.-]*(/\w[\w.-]*)?", None),
}

_MAY_REACH_OUT = "it may load code, open files or reach another address"
_NOT_PLAIN = "its value is not a number or a plain word"
_SECRET = "it is a secret"


def flag_objection(flag: str, value: Any) -> str | None:
    """Why the flag is left out, if it is."""
    if not re.fullmatch(r"[a-z][\w-]*(\.\w[\w-]*)*", flag, re.ASCII):
        return "that is not a flag's name"
    if any(re.match(r"-(?!\d)", word) or not word.isprintable() for word in _words(value)):
        return _NOT_PLAIN  # it could pass for another flag
    for key, leaf in _leaves(flag, value):
        if _is_exception(key, leaf):
            continue
        if is_secret(key, leaf):
            return _SECRET
        if _is_risky(key) or any(risky.startswith(key) for risky in _RISKY_FLAGS):
            return _MAY_REACH_OUT
        if not (_PLAIN.fullmatch(leaf) and re.fullmatch(r"[\w.+-]+", key, re.ASCII)):
            return _NOT_PLAIN
    return None


def variable_objection(name: str, value: str) -> str | None:
    if not re.fullmatch(r"[A-Z][A-Z0-9_]*", name):
        return "that is not the name of an engine's variable"
    if is_secret(name, value):
        return _SECRET
    if _is_risky(name):
        return _MAY_REACH_OUT
    if not _PLAIN.fullmatch(value):
        return _NOT_PLAIN
    if not (_ENGINE_VARIABLE.match(name) or _SWITCH_OR_NUMBER.fullmatch(value)):
        return "it is not a variable of the engine or of its libraries"
    return None


def caution(flag: str, value: Any) -> str | None:
    """What the user must know of a flag that passed, in words that follow its name."""
    for key, leaf in _leaves(flag, value):
        if _is_exception(key, leaf) and (text := _EXCEPTIONS[key][1]):
            return text.format(leaf)
    return None


def shown(text: object) -> str:
    """Published text as it may stand in a comment or on a terminal: short, on one line, and with no `$`."""
    return re.sub(r"[^ -#%-~]", "?", str(text))[:120]


def _is_exception(key: str, leaf: str) -> bool:
    return key in _EXCEPTIONS and bool(re.fullmatch(_EXCEPTIONS[key][0], leaf, re.ASCII))


def _is_risky(name: str) -> bool:
    return bool(_RISKY_NAME.search(name.lower().replace("-", "_")))


def _words(value: Any) -> list[str]:
    return list(map(str, value if isinstance(value, list) else [value]))


def _leaves(flag: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each of a flag's values as text. One inside JSON is named as in `speculative-config.model`."""
    for word in _words(value):
        try:
            is_json = word.startswith(("{", "[")) and "$" not in word
            yield from _json_leaves(flag, json.loads(word) if is_json else word)
        except (ValueError, RecursionError):
            yield flag, word


def _json_leaves(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if value and isinstance(value, dict):
        for name, item in value.items():
            yield from _json_leaves(f"{key}.{name}", item)
    elif value and isinstance(value, list):
        for item in value:
            yield from _json_leaves(key, item)
    else:
        yield key, "" if value in ({}, []) else str(value)
