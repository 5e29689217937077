"""How near a point came to its GPUs' peak bandwidth and peak arithmetic. See docs/reference/measuring.md."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sweep.analysis.hardware import bound_of
from sweep.analysis.rows import grouped
from sweep.engines import get_engine
from sweep.load.summary import Numbers, numbers, succeeded
from sweep.memory.base import Peaks
from sweep.memory.shape import Unknown
from sweep.memory.traffic import Traffic
from sweep.model import Server


class Estimate(NamedTuple):
    """What an engine counted for all the GPUs of one role."""

    flops: float
    moved_bytes: float


class _Rates(NamedTuple):
    """How many GPUs would be busy with one role's work, at their peak."""

    bandwidth: float | None = None
    arithmetic: float | None = None


@dataclass(frozen=True)
class _Phase:
    """Each request's prefill or its decode, as the same work at every moment from `begin` to `end`."""

    begin: Numbers
    end: Numbers
    steps: Numbers
    tokens: Numbers  # that went through the model, with any drafts that were refused
    before: Numbers  # the length of its cache
    after: Numbers
    is_prefill: bool

    def inside(self, window: tuple[float, float]) -> Numbers:
        """The share of each that lies in the window."""
        overlap = np.clip(self.end, *window) - np.clip(self.begin, *window)
        return overlap / self._seconds

    def weight_bytes_per_s(self, traffic: Traffic, batches: int, times: Numbers) -> Numbers:
        """The requests of one batch share each reading of the weights, and batches are taken to be even."""
        requests = np.round(self._sum_at(times, np.ones_like(self.begin)))
        busy = np.minimum(requests, batches) / np.maximum(requests, 1)
        steps = busy * self._sum_at(times, self.steps / self._seconds)
        tokens = self._sum_at(times, self.tokens / self._seconds)
        per_step = np.divide(tokens, steps, out=np.ones_like(steps), where=steps > 0)
        return steps * traffic.weight_bytes(np.maximum(per_step, 1))

    @cached_property
    def _seconds(self) -> Numbers:
        return np.maximum(self.end - self.begin, 1e-6)

    def _sum_at(self, times: Numbers, values: Numbers) -> Numbers:
        """At each time, the sum of the values of the requests that were under way."""

        def passed(edges: Numbers) -> Numbers:
            order = edges.argsort()
            return np.concatenate([[0], values[order].cumsum()])[edges[order].searchsorted(times)]

        return passed(self.begin) - passed(self.end)


def roofline_columns(
    server: Server,
    row: Mapping[str, Any],
    requests: pa.Table,
    gpu_name: str | None,
    estimates: Mapping[str, Estimate],
) -> dict[str, Any]:
    """A share that cannot be known is left out. One over 1 is kept, as it shows that an input is wrong."""
    memory = server.workers[-1].fit.memory if server.workers else None
    peaks = memory and memory.device.peaks
    if server.simulated or not (peaks and server.gpus and peaks.apply_to(gpu_name) and row.get("duration")):
        return {}
    served = _Served(server, row, requests)
    if not served.has_times:
        return {}
    roles = grouped(server.workers, lambda worker: worker.role)
    is_estimated = roles.keys() <= estimates.keys()
    if is_estimated:
        seconds, flops = served.whole[1] - served.whole[0], peaks.flops(server.precision or "")
        rates = {
            role: _Rates(
                estimates[role].moved_bytes / peaks.bytes_per_s / seconds,
                estimates[role].flops / flops / seconds,
            )
            for role in roles
        }
    else:
        rates = {role: _from_shape(workers, served, peaks) for role, workers in roles.items()}
    bandwidth = _share([each.bandwidth for each in rates.values()], server.gpus)
    arithmetic = _share([each.arithmetic for each in rates.values()], server.gpus)
    if bandwidth is None and arithmetic is None:
        return {}
    columns = {
        "bandwidth_share": bandwidth,
        "arithmetic_share": arithmetic,
        "bound_by": bound_of(bandwidth, arithmetic),
        "share_source": "engine" if is_estimated else "shape",
    }
    for role, own in rates.items():
        if role != "aggregated" and own.bandwidth is not None and own.arithmetic is not None:
            gpus = sum(worker.gpus or 0 for worker in roles[role])
            columns[f"{role}_limit_share"] = max(own.bandwidth, own.arithmetic) / gpus
    return columns


def _share(rates: Sequence[float | None], gpus: int) -> float | None:
    return None if None in rates else sum(rate or 0 for rate in rates) / gpus


class _Served:
    """The requests that succeeded, and the time that the point's figures cover."""

    def __init__(self, server: Server, row: Mapping[str, Any], requests: pa.Table) -> None:
        self._server, self._row, self._requests, self._ok = server, row, requests, succeeded(requests)
        self._start = self._column("start_s")
        self._first, self._end = (self._start + self._column(name) / 1000 for name in ("ttft_ms", "e2el_ms"))
        self._inputs, self._outputs = self._column("input_tokens"), self._column("output_tokens")
        self.has_times = self._ok.any() and np.isfinite(self._end + self._inputs + self._outputs).all()

    @property
    def whole(self) -> tuple[float, float]:
        return float(self._start.min()), float(self._end.max())

    @property
    def window(self) -> tuple[float, float]:
        row = self._row
        if row.get("measure") == "steady" and row.get("window_s"):
            return row["window_start_s"], row["window_start_s"] + row["window_s"]
        return self.whole

    @cached_property
    def cached(self) -> Numbers | None:
        """Each prompt's tokens that the prefix cache held, or None if nothing says."""
        row, reported = self._row, np.nan_to_num(self._column("cached_tokens"))
        if reported.any() and self._server.role == "aggregated":  # a decode worker reports what it received
            return np.minimum(reported, self._inputs)
        if row.get("server_input_tokens") is not None:  # SGLang has no counter of hits until there is one
            return self._inputs * min(float(row.get("prefix_cache_hit_rate") or 0), 1)
        has_cache = any(worker.prefix_cache for worker in self._server.workers)
        return None if has_cache else np.zeros_like(self._inputs)

    def prefill(self) -> _Phase:
        """A long prompt takes several steps, but only one is sure."""
        cached = np.zeros_like(self._inputs) if self.cached is None else self.cached
        steps, tokens = np.ones_like(cached), self._inputs - cached
        return _Phase(self._start, self._first, steps, tokens, cached, self._inputs, is_prefill=True)

    def decode(self, worker: Server) -> _Phase:
        later = self._outputs - np.nan_to_num(self._column("first_chunk_tokens"), nan=1)
        if (self._outputs > 1).any() and self._row.get("median_tpot_ms") is None:
            raise Unknown("its replies were not streamed")
        accepted, checked = self._speculation(worker)
        steps, lengths = np.maximum(later, 0) / accepted, (self._inputs, self._inputs + self._outputs)
        return _Phase(self._first, self._end, steps, steps * checked, *lengths, is_prefill=False)

    def _speculation(self, worker: Server) -> tuple[float, int]:
        """The tokens that one step gives a request, and those that it checks."""
        if not worker.speculative:
            return 1, 1
        speculation = get_engine(str(worker.engine)).speculation(worker.flags)
        accepted = self._row.get("acceptance_length") or worker.fixed_acceptance_length
        drafts_always = worker.draft_checkpoint or (worker.fit.memory and worker.fit.memory.uses_mtp)
        if not (speculation and accepted and drafts_always):  # n-grams make a draft in only some steps
            raise Unknown("the number of its steps is not known")
        return accepted, 1 + speculation.draft_tokens

    def _column(self, name: str) -> Numbers:
        return numbers(self._requests, name)[self._ok]


def _from_shape(workers: Sequence[Server], served: _Served, peaks: Peaks) -> _Rates:
    """For the workers of one role, which are alike."""
    worker, window = workers[0], served.window
    fit, seconds = worker.fit, window[1] - window[0]
    if not (fit.shape and fit.memory and fit.weights) or fit.memory.offloads_weights:
        return _Rates()
    if fit.memory.value_bytes(fit.shape.value_bytes) > 2:  # there is no peak for float32
        return _Rates()
    traffic, moved, arithmetic_s = Traffic(fit.shape, fit.memory, fit.weights, peaks), 0.0, 0.0
    try:
        phases = [] if worker.role == "decode" else [served.prefill()]
        phases += [] if worker.role == "prefill" else [served.decode(worker)]
        for phase in phases:
            inside, lengths = phase.inside(window), (phase.before, phase.after)
            token_s = traffic.arithmetic_s(*lengths, is_prefill=phase.is_prefill)
            moved += float((inside * phase.steps) @ traffic.cache_bytes(*lengths))
            arithmetic_s += float((inside * phase.tokens) @ token_s)
    except Unknown:
        return _Rates()
    # A step may hold prefills and decodes together, so only the one that reads more is counted.
    edges = np.unique(np.clip([[phase.begin, phase.end] for phase in phases], *window))
    times, batches = (edges[:-1] + edges[1:]) / 2, traffic.batches * len(workers)
    reading = np.max([phase.weight_bytes_per_s(traffic, batches, times) for phase in phases], axis=0)
    moved += float(reading @ np.diff(edges))
    has_stages = fit.memory.layout.pp > 1  # nothing says into how many batches a pipeline cuts its requests
    knows_hits = worker.role == "decode" or served.cached is not None
    return _Rates(
        None if has_stages else moved / peaks.bytes_per_s / seconds,
        arithmetic_s / seconds if knows_hits else None,
    )
