"""Turns the metrics of a whole point into those of its row, which may cover only the steady window."""

from typing import Any

import pyarrow as pa

from sweep.columns.column import columns_of
from sweep.columns.metrics import Metrics
from sweep.load.settling import Estimate
from sweep.load.sources.request_feed import gap_stride
from sweep.load.tails import unclear_limits
from sweep.load.window import Window, WindowedRequests, window_of
from sweep.plan.values import Load


def counted_metrics(whole: dict[str, Any], requests: pa.Table, load: Load) -> dict[str, Any]:
    """Adds the `steady_` columns to a counted point's metrics, if it was long enough to have a window."""
    users = None if load.request_rate else load.concurrency
    window = window_of(requests, users) if whole["completed"] and not load.trace_speed else None
    return WindowedRequests(requests, window).with_steady_columns(whole) if window else whole


def steady_metrics(
    whole: dict[str, Any], requests: pa.Table, load: Load, gpus: int | None, known: Estimate | None
) -> dict[str, Any]:
    """Replaces a steady point's metrics with those of its window. The counts of requests stay whole."""
    if not whole["completed"]:
        return whole | {"settled": False}
    if not (known and known.window.start_s):
        known = Estimate(Window(0, whole["duration"]), None, settled=False, over=True)
    windowed = WindowedRequests(requests, known.window)
    counts = {name: value for name, value in whole.items() if name not in columns_of(Metrics)}
    metrics = windowed.with_steady_columns(counts | windowed.metrics(gpus, load.goodput))
    warnings = [] if known.settled else [_why_unsettled(known, metrics["request_throughput"], load)]
    if load.limits:
        samples = windowed.latencies()
        samples["itl"] = samples["itl"][:: gap_stride(load.concurrency)]
        warnings += [
            f"{count} samples do not show whether {metric} is within its limit. "
            "It is close to the limit, or the point needs a longer load.duration_s."
            for metric, count in unclear_limits(load.limits, samples).items()
        ]
    return metrics | {"settled": known.settled, "throughput_error": known.error, "warnings": warnings}


def _why_unsettled(known: Estimate, request_throughput: float, load: Load) -> str:
    if not known.window.start_s:
        return "The point ended before it had a steady window, so its metrics include the ramp and the drain."
    lead = f"The throughput did not settle within {load.tolerance * 100:g}%"
    if not known.over:
        return f"{lead} before the point was cut short."
    if load.request_rate:
        return (
            f"{lead}: the server finished {request_throughput:.3g} requests a second of the "
            f"{load.request_rate:g} offered. It is overloaded, or the point needs a longer load.duration_s."
        )
    return f"{lead}. The server's speed drifts or varies, or the point needs a longer load.duration_s."
