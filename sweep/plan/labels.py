"""Short names for a row's server, lengths and load, as the terminal shows them."""

import re
from collections.abc import Mapping
from typing import Any

from sweep.routers import NATIVE

_SECTION = re.compile(r"\b(args|env)\.")


def server_label(row: Mapping[str, Any], with_arm: bool = True) -> str:
    layout = layout_label(row)
    arms = "+".join(row["arms"]) if with_arm else ""
    axes = axes_label(row)
    repeat = f"#{row['repeat'] + 1}" if row["repeat"] else ""
    words = (row.get("hardware"), row.get("precision"), row.get("engine"), layout, axes, arms, repeat)
    return " ".join(filter(None, words)) or "endpoint"


def layout_label(row: Mapping[str, Any]) -> str:
    """For example `tp8 ep8 dpa`, `2x tp4 pp2`, or `3P2D tp2 ep2 dpa/tp4` with prefill before the slash."""
    workers = row.get("workers") or []
    prefill = sum(worker["role"] == "prefill" for worker in workers)
    if prefill:
        words = [
            f"{prefill}P{len(workers) - prefill}D",
            f"{_sizes(workers[0])}/{_sizes(workers[-1])}".strip("/"),
        ]
    else:
        words = [f"{len(workers)}x" * (len(workers) > 1), _sizes(row)]
    return " ".join(filter(None, [*words, None if row.get("router") == NATIVE else row.get("router")]))


def _sizes(row: Mapping[str, Any]) -> str:
    words = [f"tp{row['tp']}"] if row.get("gpus") and row.get("tp") else []
    words += [f"{name}{row[name]}" for name in ("ep", "pp", "dp") if (row.get(name) or 1) > 1]
    return " ".join(words + ["dpa"] * bool(row.get("dp_attention")))


def axes_label(row: Mapping[str, Any]) -> str:
    """The row's axis values, such as `max-num-seqs=64 image=vllm:nightly`. Empty if it has no axes."""
    axes = dict(row.get("axes") or {})
    return " ".join(f"{_SECTION.sub('', name, count=1)}={value}" for name, value in axes.items())


def lengths_label(row: Mapping[str, Any]) -> str:
    return f"{row['isl']}/{row['osl']}" if row["isl"] else str(row["workload"])


def load_label(row: Mapping[str, Any]) -> str:
    rate = f"{row['request_rate']:g}/s" if row["request_rate"] else ""
    return " ".join(filter(None, [row["concurrency"] and f"c{row['concurrency']}", rate])) or "as traced"
