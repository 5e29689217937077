"""Computes the metrics of a point's steady window from its request table."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sweep.columns.column import columns_of
from sweep.columns.steady import SteadyColumns
from sweep.load.summary import (
    all_gaps,
    latency_metrics,
    numbers,
    request_metrics,
    throughputs,
    token_pace_ms,
    tpot_of,
)
from sweep.load.tails import Mask, Numbers

_STEADY_NAMES = [name for name in columns_of(SteadyColumns) if name.startswith("steady_")]
_RAMP_ROUNDS = 2


class Window(NamedTuple):
    start_s: float
    end_s: float

    @property
    def seconds(self) -> float:
        return self.end_s - self.start_s

    def holds(self, times_s: Numbers) -> Mask:
        return (times_s > self.start_s) & (times_s <= self.end_s)


class WindowedRequests:
    """The requests that succeeded, as they are seen from a window.

    A token or a gap counts if it arrives inside, a TTFT if its request starts inside, and a TPOT or an E2EL
    if its request ends inside. A request and its prompt count by the share of its tokens that arrive inside.
    """

    def __init__(self, requests: pa.Table, window: Window) -> None:
        self._window, self._gaps = window, requests["itl_ms"]
        self._rows = np.flatnonzero(np.array(requests["status"].to_pylist()) == "ok")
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
        return np.concatenate([all_gaps(self._gaps.take(self._rows[wholly])), *cut])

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
