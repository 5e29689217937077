"""Reads how a checkpoint's weights are quantised, in each of the formats that say so."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from sweep.memory.architectures import Config

# The bytes of one weight, with its share of a scale.
WEIGHT_BYTES = {
    "fp8": 1,
    "int8": 1,
    "mxfp8": 1 + 1 / 32,
    "nvfp4": 0.5 + 1 / 16,
    "mxfp4": 0.5 + 1 / 32,
    "int4": 0.5 + 2.5 / 128,
}
_WHOLE_ATTENTION = re.compile(r"attn(\.?\*|$|\.q(_b)?_proj)")


@dataclass(frozen=True)
class Quantization:
    """Each format is a key of `WEIGHT_BYTES`, or else the checkpoint's own word for it."""

    mlp: str | None = None
    attention: str | None = None
    block: int | None = None
    kv_dtype: str | None = None


def quantization_of(settings: Config) -> Quantization:
    """`settings` is a `quantization_config`, or ModelOpt's hf_quant_config.json."""
    if not settings:
        return Quantization()
    if modules := settings.get("quantized_layers"):
        formats = {name: _named(each["quant_algo"]) for name, each in modules.items()}
        experts = _commonest(each for name, each in formats.items() if ".experts" in name)
        mlp = experts or _commonest(each for name, each in formats.items() if "attn" not in name)
        attention = _commonest(each for name, each in formats.items() if "attn" in name)
    else:
        lists = ("ignore", "exclude_modules", "modules_to_not_convert")
        kept = (name for key in lists for name in settings.get(key) or ())
        mlp = _format(settings)
        attention = None if any(map(_WHOLE_ATTENTION.search, kept)) else mlp
    cache = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    if isinstance(cache, dict):
        cache = f"fp{cache['num_bits']}"
    block = (settings.get("weight_block_size") or [None])[0]
    return Quantization(mlp, attention, block, _named(cache) if cache else None)


def _format(settings: Config) -> str:
    if algorithm := settings.get("quant_algo"):
        return _named(algorithm)
    if groups := settings.get("config_groups"):
        weights = next(iter(groups.values()))["weights"]
        if weights["type"] == "float" and weights["num_bits"] == 4:
            return "nvfp4" if weights.get("group_size") == 16 else "mxfp4"
        return f"{'fp' if weights['type'] == 'float' else 'int'}{weights['num_bits']}"
    return f"int{settings['bits']}" if "bits" in settings else _named(settings.get("quant_method"))


def _named(word: object) -> str:
    """`W4A16_NVFP4` is `nvfp4`, and `modelopt_fp8` is `fp8`."""
    words = str(word).lower().split("_")
    return next((name for name in WEIGHT_BYTES if name in words), "_".join(words))


def _commonest(formats: Iterable[str]) -> str | None:
    return next((name for name, _ in Counter(formats).most_common(1)), None)
