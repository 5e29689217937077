"""A point as one of InferenceX's results."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sweep.analysis.rows import played_sessions
from sweep.columns import PointRow
from sweep.columns.meaning import metric_of
from sweep.columns.metrics import LATENCIES
from sweep.core.command_line import flags_in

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
_OFFLOAD_BACKENDS = {  # a word of the command, and InferenceX's name for what it turns on
    "SimpleCPUOffloadConnector": "vllm-simple",
    "MooncakeStoreConnector": "mooncake",
    "OffloadingConnector": "native",
    "--kv-offloading-size": "native",
    "--enable-hierarchical-cache": "hicache",
}
_PRECISION_SUFFIX = re.compile(r"-((mx|nv)?fp\d+|bf16)(-.*)?$")
_NO_WORKER = {"tp": 0, "pp": 1, "dcp_size": 1, "pcp_size": 1, "ep": 0, "dp_attention": "false"}

STATISTICS = ("mean", "median", "std", "p90", "p99", "p99.9")  # those that InferenceX publishes
_AGENTIC_STATISTICS = {
    "mean": "mean",
    "p50": "median",
    "p75": "p75",
    "p90": "p90",
    "p95": "p95",
    "std": "std",
}


def inferencex_result(row: PointRow) -> dict[str, Any]:
    is_split = row["prefill_gpus"] is not None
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
        **({"kv_p2p_transfer": _kv_transfer(row)} if is_split else {}),
        **(layout := _layout(row)),
        **(_agentic_result(row, layout) if played_sessions(row) else _fixed_length_result(row)),
    }


def _fixed_length_result(row: PointRow) -> dict[str, Any]:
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
        "isl": row["isl"],
        "osl": row["osl"],
        **{name: _ratio(metric_of(row, column), gpus) for name, (column, gpus) in divisions.items()},
        **seconds,
        **{f"{statistic}_intvty": _ratio(1, seconds[f"{statistic}_tpot"]) for statistic in STATISTICS},
    }


def _agentic_result(row: PointRow, layout: Mapping[str, Any]) -> dict[str, Any]:
    def by_statistic(column: str, divisor: int = 1) -> dict[str, float | None]:
        return {
            theirs: _ratio(metric_of(row, column.format(ours)), divisor)
            for theirs, ours in _AGENTIC_STATISTICS.items()
        }

    latency = {name: by_statistic(f"{{}}_{name}_ms", 1000) for name in LATENCIES}
    latency["intvty"] = {name: _ratio(1, tpot) for name, tpot in latency["tpot"].items()} | {"std": None}
    latency["e2e_norm_intvty"] = by_statistic("{}_e2e_throughput_per_user")
    rates = {"input": row["input_throughput"], "output": row["output_throughput"]}
    rates["total"] = row["total_token_throughput"]
    throughput = {
        **{name: {"tokens_per_second": rate} for name, rate in rates.items()},
        "duration_seconds": row["duration"],
        "per_gpu": {f"{name}_tput_tps": _ratio(rate, row["gpus"]) for name, rate in rates.items()},
    }
    hit_rates = {"gpu": row["gpu_cache_hit_rate"], "cpu": row["cpu_cache_hit_rate"]}
    hit_rates["overall"] = row["prefix_cache_hit_rate"]
    return {
        "scenario_type": "agentic-coding",
        **(_overall_sizes(layout) if layout["is_multinode"] else {}),
        **_offload(row),
        "num_requests_total": sum(row[count] or 0 for count in ("completed", "failed", "over_context")),
        "num_requests_successful": row["completed"],
        "request_metrics": {
            "latency": latency,
            "throughput": throughput,
            "cache": {"theoretical_cache_hit_rate": row["ideal_cache_hit_rate"]},
        },
        "server_metrics": {"cache": {f"{tier}_cache_hit_rate": rate for tier, rate in hit_rates.items()}},
    }


def _overall_sizes(layout: Mapping[str, Any]) -> dict[str, Any]:
    tp, ep, attention = (
        [layout[f"{role}_{size}"] for role in ("prefill", "decode")] for size in ("tp", "ep", "dp_attention")
    )
    return {"tp": sum(tp), "ep": max(ep), "dp_attention": "true" if "true" in attention else "false"}


def _offload(row: PointRow) -> dict[str, Any]:
    command = " ".join(row["argv"])
    backend = next((name for word, name in _OFFLOAD_BACKENDS.items() if word in command), None)
    return {
        "kv_offloading": "dram" if backend else "none",
        "kv_offload_backend": backend and {"name": backend},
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
