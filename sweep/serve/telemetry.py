"""What the GPUs and the engine's own counters say about a timed window."""

import fnmatch
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sweep.engines.base import Engine, as_count
from sweep.node.gpus import ask, handle_of

if TYPE_CHECKING:
    from prometheus_client.samples import Sample

CACHE_HIT_COUNTERS = (
    *("cached_tokens", "gpu_cached_tokens", "cpu_cached_tokens", "storage_cached_tokens"),
    *("looked_up_gpu_cached_tokens", "looked_up_cpu_cached_tokens"),
)
_SAMPLE_S = 0.1  # NVML updates about this often
_SHORTEST_S = 0.5  # a shorter window has too few updates to measure energy
# Power cap, hardware slowdown, and the two thermal and the power-brake slowdowns; not idling.
_THROTTLED = 0x4 | 0x8 | 0x20 | 0x40 | 0x80


class GpuWindow:
    """Samples the GPUs for as long as it is held."""

    def __init__(self, gpu_ids: Sequence[str]) -> None:
        self._handles = [handle for gpu_id in gpu_ids if (handle := handle_of(gpu_id))]
        self._over = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._memory: list[int] = []
        self._throttled: list[bool] = []
        self._energy: list[tuple[float, float]] = []  # the monotonic time, and the counter in joules

    def __enter__(self) -> Self:
        self._read_energy()
        if self._handles:
            self._sampler.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._over.set()
        if self._handles:
            self._sampler.join()
        self._read_energy()

    def metrics(self, output_tokens: int | None, span: tuple[float, float] | None = None) -> dict[str, float]:
        """`span` narrows energy and power to the part between two monotonic times."""
        metrics = {}
        if self._memory:
            metrics["peak_gpu_memory_gb"] = max(self._memory) / 1e9
        if self._throttled:
            metrics["throttled_fraction"] = sum(self._throttled) / len(self._throttled)
        if not self._energy:
            return metrics
        times, joules = zip(*self._energy, strict=True)
        start, end = span or (times[0], times[-1])
        if (
            end - start >= _SHORTEST_S
            and (used := float(np.diff(np.interp((start, end), times, joules))[0])) > 0
        ):
            metrics |= {"energy_j": used, "mean_power_w": used / (end - start)}
            metrics |= {"energy_per_output_token_j": used / output_tokens} if output_tokens else {}
        return metrics

    def _read_energy(self) -> None:
        if readings := self._each("nvmlDeviceGetTotalEnergyConsumption"):
            self._energy.append((time.monotonic(), sum(readings) / 1000))

    def _sample(self) -> None:
        while not self._over.is_set():
            self._memory += [memory.used for memory in self._each("nvmlDeviceGetMemoryInfo")]
            if reasons := self._each("nvmlDeviceGetCurrentClocksEventReasons"):
                self._throttled.append(any(reason & _THROTTLED for reason in reasons))
            if not self._over.wait(_SAMPLE_S):
                self._read_energy()

    def _each(self, function: str) -> list[Any]:
        """A reading from every GPU, or from none, because part of a sum would be wrong."""
        readings = [ask(function, handle) for handle in self._handles]
        return [] if None in readings else readings


def read_metrics(exposition: str, names: Mapping[str, str], engine: Engine | None) -> dict[str, list[float]]:
    """Each metric's values, which can be added up. `names` maps ours to ones like `name{label="x*"}`.

    Where a scheduler's ranks repeat a count, or it is also given for each priority, the largest is the count.
    """
    samples = defaultdict(list)
    for sample in _samples(exposition, tuple(name.partition("{")[0] for name in names.values())):
        labelled = [f'{sample.name}{{{label}="{value}"}}' for label, value in sample.labels.items()]
        for name, pattern in names.items():
            if fnmatch.filter([sample.name, *labelled], pattern):
                samples[name].append(sample)
    values = {name: [sample.value for sample in found] for name, found in samples.items()}
    if engine:
        for name in engine.repeated_metrics & samples.keys():
            by_scheduler = defaultdict(list)
            for sample in samples[name]:
                by_scheduler[sample.labels.get(engine.scheduler_label)].append(sample.value)
            values[name] = list(map(max, by_scheduler.values()))
    return values


def read_capacities(exposition: str, engine: Engine) -> list[int]:
    """The tokens in each scheduler's KV cache."""
    if engine.capacity_metric is None:
        return []
    (name, label), by_scheduler = engine.capacity_metric, {}
    for sample in _samples(exposition, (name,)):
        if sample.name == name and (tokens := as_count(sample.labels.get(label) if label else sample.value)):
            by_scheduler[sample.labels.get(engine.scheduler_label)] = tokens
    return list(by_scheduler.values())


def _samples(exposition: str, families: tuple[str, ...]) -> list["Sample"]:
    from prometheus_client.parser import text_string_to_metric_families

    wanted = "".join(line for line in exposition.splitlines(keepends=True) if line.startswith(families))
    return [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]


def counter_metrics(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, float]:
    if "output_tokens" not in before or "output_tokens" not in after:
        return {}
    # SGLang leaves a counter out until it first moves.
    moved = Counter({name: round(value - before.get(name, 0)) for name, value in after.items()})
    metrics: dict[str, float] = {
        "server_input_tokens": moved["input_tokens"],
        "server_output_tokens": moved["output_tokens"],
        "preemptions": moved["preemptions"],
        **_cache_hits(moved),
    }
    if drafts := moved["drafts"]:
        accepted = moved["accepted_tokens"] if "accepted_tokens" in after else moved["output_tokens"] - drafts
        metrics["acceptance_length"] = 1 + accepted / drafts
    return metrics


def _cache_hits(moved: Mapping[str, int]) -> dict[str, float]:
    """A hit is a prompt token that was not computed, whether its KV was on the GPU or had been offloaded.

    An engine counts all hits, or each tier's, or both. What it does not count is left out.
    """
    on_gpu = moved.get("gpu_cached_tokens", moved.get("looked_up_gpu_cached_tokens"))
    offloaded = moved.get("cpu_cached_tokens", moved.get("looked_up_cpu_cached_tokens"))
    if "storage_cached_tokens" in moved:
        offloaded = (offloaded or 0) + moved["storage_cached_tokens"]
    hits = moved.get("cached_tokens", None if on_gpu is None else on_gpu + (offloaded or 0))
    if hits is None:
        return {}
    tokens = {"prefix_cache_hit_rate": hits, "gpu_cache_hit_rate": on_gpu, "cpu_cache_hit_rate": offloaded}
    total = moved.get("input_tokens")
    rates = {name: count / total for name, count in tokens.items() if total and count is not None}
    return {"prefix_cache_hit_tokens": hits, **rates}
