"""How vLLM divides a GPU's memory. It measures what a step needs, and gives the cache the rest."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Self

from sweep.engines.base import Flags, Layout, as_count
from sweep.engines.vllm import json_flag
from sweep.memory.base import GIB, Cache, Cost, Device, Memory, Pool, as_number
from sweep.memory.shape import Parts, Recurrence, Shape

_USUAL_SHARE = 0.92
_TAKES_ALL_SINCE = (0, 34)  # it then sizes the cache after its warm-up, from all that is free
_VERSION = re.compile(r"(?:^vllm==|vllm-openai[\w-]*:v)(\d+)\.(\d+)")
_BLOCK_TOKENS = 16
_REQUANTISING_VARIABLES = ("VLLM_FP8_MOE_REQUANT", "VLLM_HUMMING_ONLINE_QUANT_CONFIG")
# What it measures cannot be known beforehand. These are estimates, of which the benchmarks say more.
_WORKSPACE_BYTES = 0.6 * GIB
_COLLECTIVE_BYTES = 1.5 * GIB
_FREE_BYTES = 1.5 * GIB  # the CUDA context and the margin, which count only when it takes everything
_STEP_BYTES = 24  # for each hidden value of each token in a step
_EXPERT_BYTES = 4  # more, for each expert that the token uses
_LATENT_HEAD_BYTES = 64 * 1024 * 256 * 2  # for each head, it expands 64K cached tokens at once


@dataclass(frozen=True, kw_only=True)
class VllmMemory(Memory):
    share_flag = "gpu-memory-utilization"
    takes_all: bool  # if it is given no share
    kv_bytes: float | None
    kv_tokens: int | None
    batch_tokens: int | None
    states: int  # that a request holds, for each recurrent layer
    fits_context: bool  # it shortens the context to what the cache holds

    @classmethod
    def read(
        cls, flags: Flags, env: Mapping[str, str], layout: Layout, device: Device, release: Sequence[str]
    ) -> Self:
        versions = [(int(found[1]), int(found[2])) for found in map(_VERSION.search, release) if found]
        is_new = bool(versions) and versions[0] >= _TAKES_ALL_SINCE
        kv_bytes: float | None = as_count(flags.get("kv-cache-memory-bytes", flags.get("kv-cache-memory")))
        if not device.is_gpu and (gib := as_number(env.get("VLLM_CPU_KVCACHE_SPACE"))):
            kv_bytes = gib * GIB
        blocks = as_count(flags.get("num-gpu-blocks-override"))
        speculation = json_flag(flags, "speculative-config")
        drafts = as_count(speculation.get("num_speculative_tokens")) or 0
        return cls(
            layout=layout,
            device=device,
            share=None if kv_bytes or blocks else as_number(flags.get(cls.share_flag)),
            dtype=str(flags.get("dtype", "auto")),
            kv_dtype=str(flags.get("kv-cache-dtype", "auto")),
            quantization=str(flags.get("quantization") or "") or None,
            requantises=bool(json_flag(flags, "quantization-config"))
            or any(env.get(name, "none").lower() != "none" for name in _REQUANTISING_VARIABLES),
            overrides=json.dumps(json_flag(flags, "hf-overrides"), default=str),
            context=as_count(flags.get("max-model-len")),
            offloads_weights=any(
                as_number(flags.get(name)) for name in ("cpu-offload-gb", "offload-group-size")
            ),
            token_shards=as_count(flags.get("decode-context-parallel-size", flags.get("dcp"))) or 1,
            uses_mtp=str(speculation.get("method")).endswith("mtp"),
            uses_windows=not flags.get("disable-hybrid-kv-cache-manager"),
            state_dtype=str(flags.get("mamba-ssm-cache-dtype")),
            takes_all=is_new and flags.get("enable-extensible-kv-cache") is not False,
            kv_bytes=kv_bytes,
            kv_tokens=blocks and blocks * (as_count(flags.get("block-size")) or _BLOCK_TOKENS),
            batch_tokens=as_count(flags.get("max-num-batched-tokens")),
            states=(1 if flags.get("enable-prefix-caching") is False else 3) + drafts,
            fits_context=str(flags.get("max-model-len")) in ("-1", "auto"),
        )

    @property
    def gpus_of_a_copy(self) -> int:
        return self.layout.gpus

    def weights_on_a_gpu(self, weights: Parts) -> float:
        """Experts are divided among the data-parallel ranks too, with or without expert parallelism."""
        layout = self.layout
        divided = weights.total - weights.replicated - weights.experts
        experts = weights.experts / (layout.tp * layout.dp)
        return (weights.replicated + divided / self.attention_tp + experts) / layout.pp

    def layout_problem(self, shape: Shape) -> str | None:
        if self.layout.ep > 1 and not shape.experts:
            return f"it has no experts to divide among ep={self.layout.ep}"
        return super().layout_problem(shape)

    def cache(self, shape: Shape, cost: Cost, weight_bytes: float) -> Cache:
        """vLLM counts the tokens of as many requests of the longest context as its one pool holds."""
        if self.kv_tokens:
            size = self.kv_tokens * (cost.full + cost.windowed)
        else:
            size = self.kv_bytes or max(self._budget(shape) - weight_bytes, 0)
        cost = self._padded(shape, replace(cost, state=cost.state * self.states))
        # While a prompt is read, a window also holds the chunks that are in flight.
        longest = replace(cost, window=cost.window + (self.layout.pp + 1) * self._step_tokens)
        context = self.context or shape.context or self._step_tokens
        return Cache(int(size * context / longest.of(context)), (Pool(size, cost),))

    def doubt(self, shape: Shape, cache: Cache) -> str | None:
        context = self.context or shape.context or 0
        if 0 < cache.tokens < context and not self.fits_context:
            return (
                f"its KV cache should hold {cache.tokens:,} tokens, and vLLM needs room for one request of "
                f"{context:,}. Lower --max-model-len"
            )
        return super().doubt(shape, cache)

    def _padded(self, shape: Shape, cost: Cost) -> Cost:
        """It puts the layers of each kind in groups that are all of one size, and pads the last of them."""
        sliding = sum(bool(layer.window and self.uses_windows) for layer in shape.attention)
        recurrent = sum(isinstance(layer, Recurrence) for layer in shape.layers)
        counts = (len(shape.attention) - sliding, sliding, recurrent)
        least, most = min(filter(None, counts)), max(counts)
        group = most if most < 1.5 * least else least
        full, windowed, state = (ceil(count / group) * group / count if count else 1 for count in counts)
        return Cost(cost.full * full, cost.windowed * windowed, cost.window, cost.state * state)

    @property
    def _step_tokens(self) -> int:
        memory_gb = self.device.memory_gb or 0
        return self.batch_tokens or (16384 if memory_gb >= 160 else 8192 if memory_gb >= 70 else 2048)

    def _budget(self, shape: Shape) -> float:
        """For the weights and the cache."""
        usable, share = self.device.usable_bytes, self.share or (1 if self.takes_all else _USUAL_SHARE)
        step = self._step_tokens * shape.hidden_size * (_STEP_BYTES + _EXPERT_BYTES * shape.active_experts)
        if (layer := shape.attention[0]).is_latent:
            step = max(step, _LATENT_HEAD_BYTES * layer.heads // self.attention_tp)
        collectives = _COLLECTIVE_BYTES if self.layout.gpus > 1 else 0
        return min(usable * share, usable - _FREE_BYTES) - _WORKSPACE_BYTES - step - collectives
