"""A point's steady window: where it lies, its metrics, and what the point's row takes from them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from sweep.analysis.validity import Flaw
from sweep.columns.column import columns_of
from sweep.columns.metrics import Metrics, SteadyColumns
from sweep.load.summary import (
    Numbers,
    all_gaps,
    latency_metrics,
    numbers,
    request_metrics,
    succeeded,
    throughputs,
    token_pace_ms,
    tpot_of,
)
from sweep.load.supervisor import Estimate, Window, backlog_grows
from sweep.model import Load

_STEADY_NAMES = [name for name in columns_of(SteadyColumns) if name.startswith("steady_")]
_RAMP_ROUNDS = 2
_MIN_SERVED = 0.9  # of the rate that a trace offers

RAN_OUT = "The requests ran out before the point was over. Give more prompts, or a higher num_requests."


class WindowedRequests:
    """The requests that succeeded, as they are seen from a window.

    A token or a gap counts if it arrives inside, a TTFT if its request starts inside, and a TPOT or an E2EL
    if its request ends inside. A request and its prompt count by the share of its tokens that arrive inside.
    """

    def __init__(self, requests: pa.Table, window: Window) -> None:
        self._window, self._gaps = window, requests["itl_ms"]
        self._rows = np.flatnonzero(succeeded(requests))
        names = ("start_s", "ttft_ms", "e2el_ms", "input_tokens", "output_tokens", "first_chunk_tokens")
        self._start, self._ttft, self._e2el, self._inputs, self._outputs, self._first_chunk = (
            numbers(requests, name)[self._rows] for name in names
        )
        self._first, self._end = self._start + self._ttft / 1000, self._start + self._e2el / 1000
        self._ended = window.holds(self._end)
        self._shares = (window.holds(self._first) & self._ended).astype(float)
        overlaps = (self._first <= window.end_s) & (self._end > window.start_s)
        for request in np.flatnonzero(overlaps & (self._shares == 0)):
            self._shares[request] = self._share_inside(request)

    def latencies(self, with_gaps: bool = True) -> dict[str, Numbers]:
        """The samples of each latency, in milliseconds."""
        tpot = tpot_of(self._ttft, self._e2el, self._outputs)
        return {
            "ttft": self._ttft[self._window.holds(self._start)],
            "tpot": tpot[self._ended & (self._outputs > 1)],
            "e2el": self._e2el[self._ended],
            "itl": self._gaps_inside() if with_gaps else tpot[:0],
        }

    def token_pace_ms(self) -> float | None:
        each = (self._ttft, self._e2el, self._outputs, self._first_chunk)
        return token_pace_ms(*(values[self._ended] for values in each))

    def metrics(self, gpus: int | None, goodput: Iterable[tuple[str, float]]) -> dict[str, Any]:
        """The metrics that `summarize` gives for a whole point, for the window alone."""
        seconds = self._window.seconds
        in_flight_s = np.clip(self._end, *self._window) - np.clip(self._start, *self._window)
        metrics: dict[str, Any] = {
            "duration": seconds,
            "total_input_tokens": round(self._shares @ self._inputs),
            "total_output_tokens": round(self._shares @ self._outputs),
            "mean_concurrency": float(in_flight_s.sum() / seconds),
        }
        metrics |= throughputs(metrics | {"completed": float(self._shares.sum())}, gpus)
        if self._ended.any():
            each = (self._ttft, self._e2el, self._outputs, self._first_chunk)
            ttft, e2el, outputs, first_chunk = (values[self._ended] for values in each)
            metrics |= request_metrics(
                ttft, e2el, outputs, first_chunk, metrics["request_throughput"], goodput
            )
        return metrics | latency_metrics(self.latencies())

    def with_steady_columns(self, metrics: dict[str, Any]) -> dict[str, Any]:
        steady = latency_metrics(self.latencies(with_gaps=False))
        steady["output_throughput"] = round(self._shares @ self._outputs) / self._window.seconds
        columns = {name: steady.get(name.removeprefix("steady_")) for name in _STEADY_NAMES}
        thin = [f"steady_{name}" for name in steady["thin_percentiles"] if f"steady_{name}" in columns]
        place = {"window_start_s": self._window.start_s, "window_s": self._window.seconds}
        return metrics | columns | place | {"thin_percentiles": metrics["thin_percentiles"] + thin}

    def _gaps_inside(self) -> Numbers:
        wholly = self._window.holds(self._first) & self._ended
        partly = map(self._chunks, np.flatnonzero((self._shares > 0) & ~wholly))
        cut = [gaps[self._window.holds(times[1:])] for times, gaps in partly]
        rows = np.isin(np.arange(len(self._gaps)), self._rows[wholly])
        return np.concatenate([all_gaps(self._gaps, rows), *cut])

    def _share_inside(self, request: Any) -> float:
        """The table has no count of tokens for any chunk but the first, so the others count alike."""
        inside = self._window.holds(self._chunks(request)[0])
        first = np.nan_to_num(self._first_chunk[request] / self._outputs[request], nan=1 / len(inside))
        return float(first * inside[0] + (1 - first) * inside[min(1, len(inside) - 1) :].mean())

    def _chunks(self, request: Any) -> tuple[Numbers, Numbers]:
        """When each of a request's chunks arrived, and the gaps between them."""
        gaps = self._gaps[int(self._rows[request])].values.to_numpy()
        return self._first[request] + np.concatenate([[0], gaps.cumsum(dtype=float)]) / 1000, gaps


def window_of(requests: pa.Table, users: int | None) -> Window | None:
    """The window of a counted point, which leaves out its first two rounds, or one if it has only a few.

    `users` is None for an open loop. A closed loop's users start in step, and the wave fades only slowly.
    Its window therefore runs from the middle of one round's sending to the middle of the last round's.
    """
    starts = numbers(requests, "start_s")
    starts, round_s = np.sort(starts[~np.isnan(starts)]), np.nanmean(numbers(requests, "e2el_ms")) / 1000
    rounds = len(starts) // users - 1 if users else int(starts[-1] / round_s)  # before the last
    if (skipped := min(_RAMP_ROUNDS, rounds // 2)) < 1:
        return None
    if not users:
        return Window(float(skipped * round_s), float(starts[-1]))
    window = Window(float(starts[skipped * users + users // 2]), float(starts[rounds * users + users // 2]))
    return window if window.seconds > 0 else None


def counted_metrics(whole: dict[str, Any], requests: pa.Table, load: Load) -> dict[str, Any]:
    """Adds the `steady_` columns to a counted point's metrics, if it was long enough to have a window."""
    users = None if load.request_rate else load.concurrency
    window = window_of(requests, users) if whole["completed"] and not load.is_paced else None
    return WindowedRequests(requests, window).with_steady_columns(whole) if window else whole


def steady_metrics(
    whole: dict[str, Any], requests: pa.Table, load: Load, gpus: int | None, known: Estimate | None
) -> dict[str, Any]:
    """Replaces a steady point's metrics with those of its window. The counts of requests stay whole."""
    whole = whole | {"settled": False} | overload_columns(requests, load)
    if not (whole["completed"] and known and known.window.start_s):
        return whole
    windowed = WindowedRequests(requests, known.window)
    counts = {name: value for name, value in whole.items() if name not in columns_of(Metrics)}
    metrics = windowed.with_steady_columns(counts | windowed.metrics(gpus, load.settings.goodput.items()))
    if "median_ttft_ms" not in metrics or "median_e2el_ms" not in metrics:
        return whole
    overloaded = {"overloaded": False} if known.settled and load.request_rate else {}
    return metrics | {"settled": known.settled, "throughput_error": known.error} | overloaded


def unsettled(metrics: dict[str, Any], load: Load, ran_out: bool) -> list[Flaw]:
    """An overloaded open loop never settles, and that is its result."""
    if metrics["settled"] or metrics.get("overloaded"):
        return []
    if "window_s" in metrics:
        what = f"The throughput did not settle within {load.settings.tolerance * 100:g}%."
    else:
        what = "The point ended before it had a steady window, so its metrics include the ramp and the drain."
    if ran_out:
        return [Flaw(f"{what} {RAN_OUT}")]
    if "window_s" not in metrics:
        return [Flaw(f"{what} Give it a longer load.duration_s.")]
    advice = "Give it a longer load.duration_s, or a wider load.tolerance."
    return [Flaw(f"{what} The server's speed drifts or varies. {advice}")]


def overload_columns(requests: pa.Table, load: Load) -> dict[str, Any]:
    if not load.is_open_loop:
        return {}
    start_s, ttft_ms, e2el_ms = (numbers(requests, name) for name in ("start_s", "ttft_ms", "e2el_ms"))
    if load.request_rate and np.isnan(start_s).all():  # SGLang's client gives no times, so space them evenly
        start_s = numbers(requests, "index") / load.request_rate
    times = np.array([start_s, start_s + ttft_ms / 1000, start_s + e2el_ms / 1000])[:, ~np.isnan(e2el_ms)]
    if load.request_rate:
        return {"overloaded": backlog_grows(*times)}
    due_s = start_s[~np.isnan(start_s)]
    if not times.size or not np.ptp(due_s):
        return {}
    offered, served = (len(due_s) - 1) / np.ptp(due_s), times.shape[1] / (times[2].max() - due_s.min())
    # Neither is enough: a trace may grow busier towards its end, and long replies lower any served rate.
    overloaded = served < _MIN_SERVED * offered and backlog_grows(*times)
    return {"offered_request_rate": float(offered), "overloaded": bool(overloaded)}


def burst_columns(requests: pa.Table, load: Load, has_rounds: bool = True) -> dict[str, Any]:
    """A counted closed loop's latencies without its opening burst, in which all its users arrive at once.

    They are those of its steady window or, if it has none, of the requests that followed the first round.
    Without `has_rounds`, the users' requests are too unlike for a window.
    """
    users = load.concurrency or 1
    if users == 1 or load.request_rate or load.is_steady:
        return {}
    has_times = not any(np.isnan(numbers(requests, name)).all() for name in ("start_s", "e2el_ms"))
    if has_times and has_rounds and (window := window_of(requests, users)):
        after = WindowedRequests(requests, window)
    else:
        sent = np.flatnonzero(np.array(requests["status"].to_pylist()) != "over_context")
        later = requests.slice(sent[users] if len(sent) > users else len(requests))
        start = later.schema.get_field_index("start_s")
        undated = later.set_column(start, "start_s", pa.array(np.zeros(len(later))))
        after = WindowedRequests(undated, Window(-np.inf, np.inf))
    metrics = latency_metrics(after.latencies()) | {"mean_token_pace_ms": after.token_pace_ms()}
    latencies = {name: ms for name, ms in metrics.items() if name.endswith("_ms") and ms is not None}
    return {"after_burst_ms": latencies, "after_burst_thin": metrics["thin_percentiles"]}
