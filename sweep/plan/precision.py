"""Reads a precision from a checkpoint's name, or from the flag that converts its weights."""

import re
from collections.abc import Mapping
from typing import Any

_PRECISION = re.compile(r"(?:mx|nv)?fp(?:4|8|16|32)|bf16|int[48]")
_SCHEMES = {"awq": "int4", "gptq": "int4", "w4a16": "int4", "w8a8": "int8"}
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
UNQUANTISED = frozenset(_DTYPES.values())


def served_precision(precision: str, flags: Mapping[str, Any]) -> str:
    """Both engines convert weights to `--quantization` or `--dtype` as they load them, unless quantised."""
    if precision not in UNQUANTISED:
        return precision
    return precision_in_name(str(flags.get("quantization"))) or _DTYPES.get(
        str(flags.get("dtype")), precision
    )


def precision_in_name(checkpoint: str) -> str | None:
    """`Qwen/Qwen3-8B-FP8` is `fp8`, and `Qwen/Qwen3-8B-AWQ` is `int4`. Most names do not say."""
    words = re.findall(r"[a-z0-9]+", checkpoint.rstrip("/").rpartition("/")[2].lower())
    named = [word for word in words if _PRECISION.fullmatch(word)]
    return next(iter([*named, *(_SCHEMES[word] for word in words if word in _SCHEMES)]), None)


def contradicts(checkpoint: str, precision: str) -> bool:
    """Whether the name gives another precision. `fp4` agrees with `nvfp4`, and `awq` with a name in AWQ."""
    named = precision_in_name(checkpoint)
    if named is None or precision in checkpoint.lower():
        return False
    return not (named.endswith(precision) or precision.endswith(named))
