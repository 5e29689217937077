"""Short names for a row's server, lengths and load, as the terminal shows them."""

from collections.abc import Mapping
from typing import Any


def server_label(row: Mapping[str, Any], with_arm: bool = True) -> str:
    layout = f"tp{row['tp']}" if row.get("gpus") and row.get("tp") else ""
    layout += f" ep{row['ep']}" * ((row.get("ep") or 1) > 1) + " dpa" * bool(row.get("dp_attention"))
    arms = "+".join(row["arms"]) if with_arm else ""
    axes = axes_label(row)
    repeat = f"#{row['repeat'] + 1}" if row["repeat"] else ""
    words = (row.get("hardware"), row.get("precision"), row.get("engine"), layout, axes, arms, repeat)
    return " ".join(filter(None, words)) or "endpoint"


def axes_label(row: Mapping[str, Any]) -> str:
    """The row's axis values, such as `max-num-seqs=64 image=vllm:nightly`. Empty if it has no axes."""
    axes = dict(row.get("axes") or {})
    return " ".join(f"{name.split('.', 1)[-1]}={value}" for name, value in axes.items())


def lengths_label(row: Mapping[str, Any]) -> str:
    return f"{row['isl']}/{row['osl']}" if row["isl"] else str(row["workload"])


def load_label(row: Mapping[str, Any]) -> str:
    rate = f"{row['request_rate']:g}/s" if row["request_rate"] else ""
    return " ".join(filter(None, [row["concurrency"] and f"c{row['concurrency']}", rate])) or "as traced"
