"""A point as one of InferenceX's results."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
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
_NO_WORKER = {"tp": 0, "pp": 1, "dcp_size": 1, "pcp_size": 1, "ep": 0, "dp_attention": "false"}

STATISTICS = ("mean", "median", "std", "p90", "p99", "p99.9")  # those that InferenceX publishes


def inferencex_result(row: PointRow) -> dict[str, Any]:
    seconds = {
        f"{statistic}_{latency}": _ratio(metric_of(row, f"{statistic}_{latency}_ms"), 1000)
        for latency in LATENCIES
        for statistic in STATISTICS
    }
    is_split = row["prefill_gpus"] is not None
    divisions = {
        "tput_per_gpu": ("total_token_throughput", row["gpus"]),
        "output_tput_per_gpu": ("output_throughput", row["decode_gpus"] if is_split else row["gpus"]),
        "input_tput_per_gpu": ("input_throughput", row["prefill_gpus"] if is_split else row["gpus"]),
    }
    return {
        "hw": row["hardware"],
        "conc": row["concurrency"],
        "image": row["image"],
        "model": row["model"],
        "infmax_model_prefix": model_prefix(row["model"]),
        "framework": _framework(row),
        "precision": _PRECISIONS.get(row["precision"] or "", row["precision"]),
        "spec_decoding": "mtp" if row["speculative"] else "none",
        "disagg": is_split,
        "recipe_fingerprint": _fingerprint(row),
        "isl": row["isl"],
        "osl": row["osl"],
        **({"kv_p2p_transfer": _kv_transfer(row)} if is_split else {}),
        **_layout(row),
        **{name: _ratio(metric_of(row, column), gpus) for name, (column, gpus) in divisions.items()},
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


def _framework(row: PointRow) -> str | None:
    if row["router"] == "dynamo":
        return f"dynamo-{row['engine']}"
    return row["engine"] if row["prefill_gpus"] is None else f"{row['engine']}-disagg"


def _kv_transfer(row: PointRow) -> str | None:
    flags = flags_in(row["argv"])
    if row["engine"] == "sglang":
        return flags.get("--disaggregation-transfer-backend", ["mooncake"])[0]
    connector = re.search(
        r'"kv_connector":\s*"(\w+)Connector', " ".join(flags.get("--kv-transfer-config", ()))
    )
    return connector[1].lower() if connector else None


def _layout(row: PointRow) -> dict[str, Any]:
    """InferenceX's multi-node fields describe any deployment. Aggregated workers count as prefill workers."""
    workers: Sequence[Mapping[str, Any]] = row["workers"] or [row]  # an endpoint lists no workers
    decode = [worker for worker in workers if worker.get("role") == "decode"]
    pools = {"prefill": [worker for worker in workers if worker not in decode], "decode": decode}
    # Each of SGLang's dp ranks is a whole copy of the model, and each of vLLM's is an attention rank.
    dp_is_copies = row["engine"] == "sglang"
    fields = {} if decode else _sizes(row, dp_is_copies)
    for role, pool in pools.items():
        sizes = _sizes(pool[0], dp_is_copies) if pool else _NO_WORKER
        fields |= {f"{role}_{name}": size for name, size in sizes.items()}
        fields[f"{role}_num_workers"] = sum((w["dp"] or 1) if dp_is_copies else 1 for w in pool)
        fields[f"num_{role}_gpu"] = sum(worker["gpus"] or 0 for worker in pool)
    if decode or fields["prefill_num_workers"] > 1 or (row["nodes"] or 1) > 1:
        return {"is_multinode": True, **fields}
    return {"is_multinode": False, **_sizes(row, dp_is_copies)}


def _sizes(worker: Mapping[str, Any], dp_is_copies: bool) -> dict[str, Any]:
    ranks = 1 if dp_is_copies else worker["dp"] or 1
    return {
        "tp": worker["tp"] and worker["tp"] * ranks,
        **{name: _size(worker["argv"], flags) for name, flags in _SIZE_FLAGS.items()},
        "ep": worker["ep"],
        "dp_attention": "true" if worker["dp_attention"] or ranks > 1 else "false",
    }


def _size(argv: Sequence[str], spellings: tuple[str, ...]) -> int | None:
    """None for an endpoint, whose flags are not known."""
    if not argv:
        return None
    flags = flags_in(argv)
    return next((int(word) for flag in spellings for word in flags.get(flag, ()) if word.isdecimal()), 1)


def _fingerprint(row: PointRow) -> str:
    """Like InferenceX's, a SHA-256 that all concurrencies of one recipe and pair of lengths share."""
    recipe = [row.get("recipe_family_id") or row["recipe_id"], row["isl"], row["osl"]]
    return hashlib.sha256(json.dumps(recipe).encode()).hexdigest()


def _ratio(amount: float | None, divisor: float | None) -> float | None:
    return amount / divisor if amount is not None and divisor else None
