"""The request table and the metrics of a point that played sessions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from sweep.columns.column import columns_of
from sweep.columns.sessions import CallColumns
from sweep.load.sources.session_lanes import SentCall
from sweep.load.summary import numbers, tpot_of

GRACE_S = 30  # for the replies that are under way when a timed point's window closes


def with_calls(requests: pa.Table, calls: Sequence[SentCall], duration_s: float | None) -> pa.Table:
    """Says which call each request was, and sets apart those that overflowed or outlasted the window."""
    ends_s = numbers(requests, "start_s") + numbers(requests, "e2el_ms") / 1000
    too_late = ends_s > (duration_s or np.inf) + GRACE_S
    statuses = [
        "over_context" if call.overflowed else "after_window" if late else status
        for call, late, status in zip(calls, too_late, requests["status"].to_pylist(), strict=True)
    ]
    columns = {name: [getattr(call, name) for call in calls] for name in columns_of(CallColumns)}
    for name, values in (columns | {"status": statuses}).items():
        field = requests.schema.field(name)
        requests = requests.set_column(
            requests.schema.get_field_index(name), field, pa.array(values, field.type)
        )
    return requests


def session_metrics(requests: pa.Table, calls: Sequence[SentCall]) -> dict[str, Any]:
    metrics: dict[str, Any] = {"num_requests": len(calls), "sessions_played": len({c.play for c in calls})}
    ok = np.array(requests["status"].to_pylist()) == "ok"
    if not ok.any():
        return metrics
    names = ("ttft_ms", "e2el_ms", "input_tokens", "output_tokens", "ideal_cached_tokens")
    ttft, e2el, inputs, outputs, ideal = (numbers(requests, name)[ok] for name in names)
    cacheable = np.array([call.cacheable_tokens for call in calls], dtype=float)[ok]
    if total := np.where(np.isnan(cacheable), inputs, cacheable).sum():
        metrics["ideal_cache_hit_rate"] = float(ideal.sum() / total)
    token_ms = e2el / outputs
    spread = (token_ms.mean(), *np.percentile(token_ms, [50, 75, 95]))
    for name, value in zip(("mean", "median", "p75", "p95"), spread, strict=True):
        metrics[f"{name}_e2e_throughput_per_user"] = float(1000 / value)
    latencies = {"ttft": ttft, "e2el": e2el, "tpot": tpot_of(ttft, e2el, outputs)[outputs > 1]}
    return metrics | {
        f"p75_{name}_ms": float(np.percentile(ms, 75)) for name, ms in latencies.items() if len(ms)
    }
