"""Turns the metrics of a whole point into those of its row, which may cover only the steady window."""

from math import sqrt
from typing import Any

import pyarrow as pa

from sweep.columns.column import columns_of
from sweep.columns.metrics import Metrics
from sweep.load.settling import Estimate
from sweep.load.sources.request_feed import gap_stride
from sweep.load.tails import Numbers, unclear_limits
from sweep.load.window import WindowedRequests, window_of
from sweep.plan.values import Load

_NO_WINDOW = "The point ended before it had a steady window, so its metrics include the ramp and the drain."
_WAVE = 0.25  # the share of the users by which the queue for a first token swells
_CHANCE = 2.5  # times the root of the users is five standard deviations, if they are independent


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
        return whole | {"settled": False, "warnings": [_NO_WINDOW]}
    windowed = WindowedRequests(requests, known.window)
    counts = {name: value for name, value in whole.items() if name not in columns_of(Metrics)}
    metrics = windowed.with_steady_columns(counts | windowed.metrics(gpus, load.goodput))
    if "median_ttft_ms" not in metrics or "median_e2el_ms" not in metrics:
        return whole | {"settled": False, "warnings": [_NO_WINDOW]}
    warnings = [] if known.settled else [_why_unsettled(known, metrics["request_throughput"], load)]
    if load.concurrency and not load.request_rate:
        warnings += _wave_warnings(windowed.waiting(), load.concurrency)
    if load.limits:
        samples = windowed.latencies()
        samples["itl"] = samples["itl"][:: gap_stride(load.concurrency)]
        warnings += [
            f"{count} samples do not show whether {metric} is within its limit. "
            "It is close to the limit, or the point needs a longer load.duration_s."
            for metric, count in unclear_limits(load.limits, samples).items()
        ]
    return metrics | {"settled": known.settled, "throughput_error": known.error, "warnings": warnings}


def _wave_warnings(waiting: Numbers, users: int) -> list[str]:
    """Some servers pull users back into step, and their throughput changes slowly as the wave grows."""
    if waiting.max() - waiting.mean() <= max(_WAVE * users, _CHANCE * sqrt(users)):
        return []
    return [
        f"The users fell into step: up to {waiting.max():.0f} of {users} waited for a first token at once. "
        "The throughput may not last, so check it with load.measure=count."
    ]


def _why_unsettled(known: Estimate, request_throughput: float, load: Load) -> str:
    lead = f"The throughput did not settle within {load.tolerance * 100:g}%"
    if not known.over:
        return f"{lead} before the point was cut short."
    if load.request_rate:
        return (
            f"{lead}: the server finished {request_throughput:.3g} requests a second of the "
            f"{load.request_rate:g} offered. It is overloaded, or the point needs a longer load.duration_s."
        )
    return f"{lead}. The server's speed drifts or varies, or the point needs a longer load.duration_s."
