"""The least that a worker must read and multiply to serve a request, from the model's shape.

Activations, communication, sampling and a draft model's own work are left out. Lengths are arrays, with a
value for each request.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sweep.memory.base import ROPE_WIDTH, Memory, Peaks
from sweep.memory.shape import Attention, Parts, Recurrence, Shape

Numbers = NDArray[np.floating[Any]]

_PREFILL_LATENT_WIDTH = 192 + 128  # of a head's key and value, into which a prefill expands the latent


class Traffic:
    """`weights` are the bytes as they were loaded. Every amount is summed over the worker's GPUs."""

    def __init__(self, shape: Shape, memory: Memory, weights: Parts, peaks: Peaks) -> None:
        self._shape, self._memory, self._weights, self._peaks = shape, memory, weights, peaks
        self._layers = Counter(shape.layers)
        layout = memory.layout
        # Data-parallel ranks that share their experts take every step together.
        self._gpus_in_step = memory.gpus_of_a_copy if shape.experts else layout.gpus // layout.dp_ranks
        self.batches = layout.gpus // self._gpus_in_step  # that the worker runs side by side
        self._head = 1 if shape.has_tied_embeddings else 0.5  # the input embedding is only looked up

    def weight_bytes(self, tokens: Numbers) -> Numbers:
        """What one step of so many tokens reads. Each token is taken to choose its experts at random."""
        shape, weights = self._shape, self._weights
        always = replace(weights, experts=0, vision=0, embeddings=weights.embeddings * self._head)
        dense, experts = map(self._memory.weights_on_a_gpu, (always, Parts(experts=weights.experts)))
        passed_over = 1 - shape.active_experts / shape.experts if shape.experts else 0
        return self._gpus_in_step * (dense + experts * (1 - passed_over**tokens))

    def cache_bytes(self, before: Numbers, after: Numbers) -> Numbers:
        """What one step moves of a request's cache, on average from one length to the other."""
        total = np.zeros_like(before)
        for layer, count in self._layers.items():
            if isinstance(layer, Recurrence):
                total += count * 2 * self._memory.cost(self._shape, [layer]).state  # read, then written
            elif layer:
                whole, unindexed = self._token_bytes(layer), self._token_bytes(replace(layer, index_width=0))
                total += count * unindexed * _attended(layer, before, after)
                total += count * (whole - unindexed) * (before + after) / 2
        return total * self._memory.attention_tp

    def arithmetic_s(self, before: Numbers, after: Numbers, *, is_prefill: bool) -> Numbers:
        """The GPU-seconds of one token at the peak, on average from one length to the other.

        A prompt's tokens do not go through the output head.
        """
        shape = self._shape
        used = {
            "attention": 1.0,
            "replicated": 1.0,
            "mlp": 1.0,
            "embeddings": 0 if is_prefill else self._head,
        }
        if shape.experts:
            used["experts"] = shape.active_experts / shape.experts
        seconds = np.zeros_like(before)
        for part, share in used.items():
            if parameters := getattr(shape.parameters, part):
                precision = self._precision(getattr(self._weights, part) / parameters)
                seconds += 2 * parameters * share / self._peaks.flops(precision)
        peak = self._peaks.flops("fp8" if self._memory.kv_value_bytes(shape) == 1 else "bf16")
        for layer, count in self._layers.items():
            if isinstance(layer, Attention):
                products = layer.heads * _head_width(layer, is_prefill) * _attended(layer, before, after)
                seconds += count * 2 * products / peak
        return seconds

    def _token_bytes(self, layer: Attention) -> float:
        cost = self._memory.cost(self._shape, [layer])
        return cost.full + cost.windowed

    def _precision(self, bytes_of_a_weight: float) -> str:
        named = self._shape.quantization or self._memory.quantization or ""
        if not named or bytes_of_a_weight > 1.5:
            return "bf16"
        if bytes_of_a_weight > 0.8:
            return "int8" if "int8" in named else "fp8"
        return "fp4" if "fp4" in named else "bf16"  # 4-bit integers are widened before they are multiplied


def _head_width(layer: Attention, is_prefill: bool) -> int:
    """The values that one head multiplies for each token that it attends to."""
    if not layer.is_latent:
        return layer.width
    return _PREFILL_LATENT_WIDTH if is_prefill else 2 * layer.width - ROPE_WIDTH


def _attended(layer: Attention, before: Numbers, after: Numbers) -> Numbers:
    """The mean number of tokens that the layer attends to, over the positions between two lengths."""
    if not (most := layer.window or layer.picked):
        return (before + after) / 2

    def pairs(length: Numbers) -> Numbers:
        within = np.minimum(length, most)
        return within * (length - within / 2)

    return (pairs(after) - pairs(before)) / np.maximum(after - before, 1)
