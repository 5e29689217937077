"""A point as one of InferenceX's results."""

import re
from typing import Any

from sweep.columns import PointRow
from sweep.columns.metrics import LATENCIES
from sweep.metrics import metric_of

_PRECISIONS = {"mxfp8": "fp8", "mxfp4": "fp4", "nvfp4": "fp4"}
_IRREGULAR_PREFIXES = {"deepseekr1": "dsr1"}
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
        "isl": row["isl"],
        "osl": row["osl"],
        "is_multinode": (row["nodes"] or 1) > 1,
        "tp": row["tp"],
        "ep": row["ep"],
        "dp_attention": "true" if row["dp_attention"] else "false",
        **{name: _ratio(metric_of(row, column), row["gpus"]) for name, column in _THROUGHPUTS.items()},
        **seconds,
        **{f"{statistic}_intvty": _ratio(1, seconds[f"{statistic}_tpot"]) for statistic in STATISTICS},
    }


def model_prefix(checkpoint: str) -> str:
    """InferenceX's short name for a model: `MiniMaxAI/MiniMax-M3-MXFP8` is `minimaxm3`."""
    name = _PRECISION_SUFFIX.sub("", checkpoint.rstrip("/").rpartition("/")[2].lower())
    name = re.sub(r"[^a-z0-9.]", "", name)
    return next((short for long, short in _IRREGULAR_PREFIXES.items() if name.startswith(long)), name)


def _ratio(amount: float | None, divisor: float | None) -> float | None:
    return amount / divisor if amount is not None and divisor else None
