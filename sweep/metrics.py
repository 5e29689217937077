"""The figures by which points are compared."""

from collections.abc import Iterable, Mapping
from typing import Any

LATENCIES = ("ttft", "tpot", "itl", "e2el")
STATISTICS = ("mean", "median", "std", "p90", "p99", "p99.9")
THROUGHPUTS = ("input_throughput", "output_throughput", "total_token_throughput")

METRIC_NAMES = (
    "request_throughput",
    "request_goodput",
    *THROUGHPUTS,
    *(f"{name}_per_gpu" for name in THROUGHPUTS),
    "output_throughput_per_user",
    "p90_e2e_throughput_per_user",
    *(f"{statistic}_{latency}_ms" for latency in LATENCIES for statistic in STATISTICS),
    "mean_token_pace_ms",
    "mean_power_w",
    "energy_j",
    "energy_per_output_token_j",
    "peak_gpu_memory_gb",
    "acceptance_length",
    "prefix_cache_hit_rate",
)


def within_limits(row: Mapping[str, Any], limits: Iterable[tuple[str, float]]) -> bool:
    return row["status"] == "ok" and all(
        row.get(name) is not None and row[name] <= most for name, most in limits
    )
