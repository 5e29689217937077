"""Turns the metrics of a whole point into those of its row, which may cover only the steady window."""

from typing import Any

import numpy as np
import pyarrow as pa

from sweep.analysis.validity import Flaw
from sweep.columns.column import columns_of
from sweep.columns.metrics import Metrics
from sweep.load.settling import Estimate, backlog_grows
from sweep.load.summary import latency_metrics, numbers
from sweep.load.window import Window, WindowedRequests, window_of
from sweep.model import Load

RAN_OUT = "The requests ran out before the point was over. Give more prompts, or a higher num_requests."


def counted_metrics(whole: dict[str, Any], requests: pa.Table, load: Load) -> dict[str, Any]:
    """Adds the `steady_` columns to a counted point's metrics, if it was long enough to have a window."""
    users = None if load.request_rate else load.concurrency
    window = window_of(requests, users) if whole["completed"] and not load.trace_speed else None
    return WindowedRequests(requests, window).with_steady_columns(whole) if window else whole


def steady_metrics(
    whole: dict[str, Any], requests: pa.Table, load: Load, gpus: int | None, known: Estimate | None
) -> dict[str, Any]:
    """Replaces a steady point's metrics with those of its window. The counts of requests stay whole."""
    whole = whole | {"settled": False} | overload_column(requests, load)
    if not (whole["completed"] and known and known.window.start_s):
        return whole
    windowed = WindowedRequests(requests, known.window)
    counts = {name: value for name, value in whole.items() if name not in columns_of(Metrics)}
    metrics = windowed.with_steady_columns(counts | windowed.metrics(gpus, load.goodput))
    if "median_ttft_ms" not in metrics or "median_e2el_ms" not in metrics:
        return whole
    overloaded = {"overloaded": False} if known.settled and load.request_rate else {}
    return metrics | {"settled": known.settled, "throughput_error": known.error} | overloaded


def unsettled(metrics: dict[str, Any], load: Load, ran_out: bool) -> list[Flaw]:
    """An overloaded open loop never settles, and that is its result."""
    if metrics["settled"] or metrics.get("overloaded"):
        return []
    if "window_s" in metrics:
        what = f"The throughput did not settle within {load.tolerance * 100:g}%."
    else:
        what = "The point ended before it had a steady window, so its metrics include the ramp and the drain."
    if ran_out:
        return [Flaw(f"{what} {RAN_OUT}")]
    if "window_s" not in metrics:
        return [Flaw(f"{what} Give it a longer load.duration_s.")]
    advice = "Give it a longer load.duration_s, or a wider load.tolerance."
    return [Flaw(f"{what} The server's speed drifts or varies. {advice}")]


def overload_column(requests: pa.Table, load: Load) -> dict[str, bool]:
    if not load.request_rate:
        return {}
    start_s, ttft_ms, e2el_ms = (numbers(requests, name) for name in ("start_s", "ttft_ms", "e2el_ms"))
    if np.isnan(start_s).all():  # SGLang's client gives no times, so take the requests as evenly spaced
        start_s = numbers(requests, "index") / load.request_rate
    times = np.array([start_s, start_s + ttft_ms / 1000, start_s + e2el_ms / 1000])
    return {"overloaded": backlog_grows(*times[:, ~np.isnan(e2el_ms)])}


def burst_columns(requests: pa.Table, load: Load) -> dict[str, Any]:
    """A counted closed loop's latencies without its opening burst, in which all its users arrive at once.

    They are those of its steady window or, if it has none, of the requests that followed the first round.
    """
    users = load.concurrency or 1
    if users == 1 or load.request_rate or load.measure == "steady":
        return {}
    sent = requests.filter(np.array(requests["status"].to_pylist()) != "over_context")
    has_times = not np.isnan(numbers(sent, "start_s")).all() and not np.isnan(numbers(sent, "e2el_ms")).all()
    if has_times and not load.plays_sessions and (window := window_of(sent, users)):
        after = WindowedRequests(sent, window)
    else:
        later = sent.slice(users)
        start = later.schema.get_field_index("start_s")
        undated = later.set_column(start, "start_s", pa.array(np.zeros(len(later))))
        after = WindowedRequests(undated, Window(-np.inf, np.inf))
    metrics = latency_metrics(after.latencies()) | {"mean_token_pace_ms": after.token_pace_ms()}
    latencies = {name: ms for name, ms in metrics.items() if name.endswith("_ms") and ms is not None}
    return {"after_burst_ms": latencies, "after_burst_thin": metrics["thin_percentiles"]}
