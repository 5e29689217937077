"""A point as one of InferenceX's results."""

import hashlib
import json
import re
from typing import Any

from sweep.columns import PointRow
from sweep.columns.metrics import LATENCIES
from sweep.command_line import flags_in
from sweep.metrics import metric_of

_PRECISIONS = {"mxfp8": "fp8", "mxfp4": "fp4", "nvfp4": "fp4"}
_FAMILIES = {  # InferenceX names a family and its version, and leaves out sizes, dates and editions
    r"deepseek-?([rv]\d+(?:\.\d+)?)": r"ds\1",
    r"(qwen|glm|kimi|minimax)-?([km]?\d+(?:\.\d+)?)": r"\1\2",
    r"gpt-oss": "gptoss",
}
_SIZE_FLAGS = {
    "pp": ("--pipeline-parallel-size", "--pp-size"),
    "dcp_size": ("--decode-context-parallel-size", "--dcp-size"),
    "pcp_size": ("--prefill-context-parallel-size",),
}
_PRECISION_SUFFIX = re.compile(r"-((mx|nv)?fp\d+|bf16)(-.*)?$")
_THROUGHPUTS = {
    "tput_per_gpu": "total_token_throughput",
    "output_tput_per_gpu": "output_throughput",
    "input_tput_per_gpu": "input_throughput",
}

STATISTICS = ("mean", "median", "std", "p90", "p99", "p99.9")  # those that InferenceX publishes


def inferencex_result(row: PointRow) -> dict[str, Any]:
    seconds = {
        f"{statistic}_{latency}": _ratio(metric_of(row, f"{statistic}_{latency}_ms"), 1000)
        for latency in LATENCIES
        for statistic in STATISTICS
    }
    return {
        "hw": row["hardware"],
        "conc": row["concurrency"],
        "image": row["image"],
        "model": row["model"],
        "infmax_model_prefix": model_prefix(row["model"]),
        "framework": row["engine"],
        "precision": _PRECISIONS.get(row["precision"] or "", row["precision"]),
        "spec_decoding": "mtp" if row["speculative"] else "none",
        "disagg": False,
        "recipe_fingerprint": _fingerprint(row),
        "isl": row["isl"],
        "osl": row["osl"],
        "is_multinode": (row["nodes"] or 1) > 1,
        "tp": row["tp"],
        **{name: _size(row, flags) for name, flags in _SIZE_FLAGS.items()},
        "ep": row["ep"],
        "dp_attention": "true" if row["dp_attention"] else "false",
        **{name: _ratio(metric_of(row, column), row["gpus"]) for name, column in _THROUGHPUTS.items()},
        **seconds,
        **{f"{statistic}_intvty": _ratio(1, seconds[f"{statistic}_tpot"]) for statistic in STATISTICS},
    }


def model_prefix(checkpoint: str) -> str:
    """InferenceX's short name for a model: `MiniMaxAI/MiniMax-M3-MXFP8` is `minimaxm3`."""
    name = _PRECISION_SUFFIX.sub("", checkpoint.rstrip("/").rpartition("/")[2].lower())
    for pattern, prefix in _FAMILIES.items():
        if family := re.match(pattern, name):
            return family.expand(prefix)
    return re.sub(r"[^a-z0-9.]", "", name)


def _size(row: PointRow, spellings: tuple[str, ...]) -> int | None:
    """None for an endpoint, whose flags are not known."""
    if not row["argv"]:
        return None
    flags = flags_in(row["argv"])
    return next((int(word) for flag in spellings for word in flags.get(flag, ()) if word.isdecimal()), 1)


def _fingerprint(row: PointRow) -> str:
    """Like InferenceX's, a SHA-256 that all concurrencies of one recipe and pair of lengths share."""
    recipe = [row.get("recipe_family_id") or row["recipe_id"], row["isl"], row["osl"]]
    return hashlib.sha256(json.dumps(recipe).encode()).hexdigest()


def _ratio(amount: float | None, divisor: float | None) -> float | None:
    return amount / divisor if amount is not None and divisor else None
