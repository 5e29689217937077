"""How SGLang divides a GPU's memory. The weights and the cache get a share that is fixed beforehand."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from sweep.engines.base import Flags, Layout, as_count, as_mapping
from sweep.memory.base import GIB, Cache, Cost, Device, Memory, Pool, as_number, is_sparse
from sweep.memory.shape import DTYPE_BYTES, Parts, Recurrence, Shape

_MIB = 2**20
# It takes its share of what is free once CUDA and the collectives have started. These two are estimates.
_CONTEXT_BYTES = 0.6 * GIB
_COLLECTIVE_BYTES = 1.0 * GIB
_PREFILL_GRAPHS_MIB, _LATENT_PREFILL_GRAPHS_MIB = 512, 1536
_VISION_FACTOR = 0.95
_REQUANTISING_METHODS = ("quark_mxfp4", "nvfp4_online")
_KEEPS_EVERY_TOKEN = ("gemma2", "gemma3")  # even in their sliding layers


@dataclass(frozen=True, kw_only=True)
class SglangMemory(Memory):
    share_flag = "mem-fraction-static"
    max_tokens: int | None
    chunk_tokens: int | None
    graph_batch: int | None
    phase: str  # `prefill` or `decode`, if it does only one
    copies_mlp: bool
    window_ratio: float  # the tokens in the pool of the sliding layers, for each in that of the others
    state_ratio: float  # the bytes in the pool of recurrent states, for each in the KV cache
    max_states: int | None
    states: int  # that a running request holds

    @classmethod
    def read(
        cls, flags: Flags, env: Mapping[str, str], layout: Layout, device: Device, release: Sequence[str]
    ) -> Self:
        graph_batch = as_count(flags.get("cuda-graph-max-bs-decode", flags.get("cuda-graph-max-bs")))
        running = (as_count(flags.get("max-running-requests")) or 0) // layout.dp_ranks
        return cls(
            layout=layout,
            device=device,
            share=as_number(flags.get(cls.share_flag)),
            dtype=str(flags.get("dtype", "auto")),
            kv_dtype=str(flags.get("kv-cache-dtype", "auto")),
            quantization=str(flags.get("quantization") or "") or None,
            requantises=flags.get("quantization") in _REQUANTISING_METHODS
            or "modelopt-quant" in flags
            or "SGLANG_HUMMING_ONLINE_QUANT_CONFIG" in env,
            overrides=json.dumps(as_mapping(flags.get("json-model-override-args")) or {}, default=str),
            context=as_count(flags.get("context-length")),
            offloads_weights=any(
                as_number(flags.get(name)) for name in ("cpu-offload-gb", "offload-group-size", "kt-cpuinfer")
            ),
            token_shards=as_count(flags.get("dcp-size")) or 1,
            uses_mtp=str(flags.get("speculative-algorithm")).upper() in ("EAGLE", "NEXTN"),
            uses_windows=not flags.get("disable-hybrid-swa-memory"),
            state_dtype=str(flags.get("mamba-ssm-dtype")),
            max_tokens=as_count(flags.get("max-total-tokens")),
            chunk_tokens=as_count(flags.get("chunked-prefill-size")),
            graph_batch=graph_batch or running or None,
            phase=str(flags.get("disaggregation-mode")),
            copies_mlp=as_count(flags.get("moe-dense-tp-size")) == 1,
            window_ratio=as_number(flags.get("swa-full-tokens-ratio")) or 0.8,
            state_ratio=as_number(flags.get("mamba-full-memory-ratio")) or 0.9,
            max_states=as_count(flags.get("max-mamba-cache-size")),
            states=1 if flags.get("disable-radix-cache") else 3,
        )

    @property
    def gpus_of_a_copy(self) -> int:
        return self.layout.gpus // self.layout.dp

    def weights_on_a_gpu(self, weights: Parts) -> float:
        tp = self.layout.tp
        # The input embedding is divided as attention is, and the output head among all of tp.
        with_attention = weights.attention + weights.vision + weights.embeddings / 2
        mlp = weights.mlp if self.copies_mlp else weights.mlp / tp
        divided = with_attention / self.attention_tp + mlp + (weights.experts + weights.embeddings / 2) / tp
        return (weights.replicated + divided) / self.layout.pp

    def kv_value_bytes(self, shape: Shape) -> int:
        if self.kv_dtype == "auto" and is_sparse(shape) and self.device.generation == "blackwell":
            return 1
        return super().kv_value_bytes(shape)

    def state_value_bytes(self, shape: Shape, layer: Recurrence) -> int:
        return DTYPE_BYTES.get(self.state_dtype) or layer.value_bytes or DTYPE_BYTES["float32"]

    def cache(self, shape: Shape, cost: Cost, weight_bytes: float) -> Cache:
        """Full layers, sliding layers and recurrent states have a pool each. It counts the first's tokens."""
        if not cost.full or shape.architecture in _KEEPS_EVERY_TOKEN:
            cost = Cost(full=cost.full + cost.windowed, state=cost.state)
        token_bytes = cost.full + cost.windowed * self.window_ratio
        if self.max_tokens and not self.device.is_gpu:
            size = float("inf")
        else:
            size = max(self._budget(shape) - weight_bytes, 0)
        pools = []
        if cost.state and self.device.is_gpu:
            usual = size * self.state_ratio / (1 + self.state_ratio)
            states = self.max_states * cost.state / self.layout.dp_ranks if self.max_states else usual
            pools.append(Pool(states, Cost(state=cost.state * self.states)))
            size = max(size - states, 0)
        tokens = int(min(size / token_bytes, self.max_tokens or float("inf")))
        pools.append(Pool(tokens, Cost(full=1)))
        if cost.windowed:
            pools.append(Pool(tokens * self.window_ratio, Cost(windowed=1, window=cost.window)))
        return Cache(tokens, tuple(pools))

    def doubt(self, shape: Shape, cache: Cache) -> str | None:
        """Redundant experts get round the first of these, and some kernels the second."""
        tp, ep, block = self.layout.tp, self.layout.ep, shape.quantization_block
        if shape.experts % ep:
            return f"its {shape.experts} experts cannot be divided among ep={ep}"
        if block and tp > ep and shape.expert_width % (block * tp // ep):
            return f"its experts are quantised in blocks of {block}, which tp={tp} with ep={ep} cuts through"
        return super().doubt(shape, cache)

    def _budget(self, shape: Shape) -> float:
        """For the weights and the cache."""
        collectives = _COLLECTIVE_BYTES if self.gpus_of_a_copy > 1 else 0
        free = self.device.usable_bytes - _CONTEXT_BYTES - collectives
        return free * (self.share or self._usual_share(shape))

    def _usual_share(self, shape: Shape) -> float:
        """SGLang's own rule, which sets memory aside for a chunk of a prompt and for the CUDA graphs."""
        layout, gib = self.layout, self.device.usable_bytes / GIB
        if gib < 20:
            chunk, batch = 2048, 8
        elif gib < 60:
            chunk, batch = 4096, 128 if layout.tp < 4 else 160
        elif gib < 160:
            chunk, batch = 8192, 256 if layout.tp < 4 else 512
        else:
            chunk, batch = 16384, 512
        batch = self.graph_batch or batch
        step_tokens = batch if self.phase == "decode" else self.chunk_tokens or chunk
        reserved_mib = 512 + 1.5 * max(step_tokens, 2048) + 128 * layout.tp * layout.pp
        if self.phase != "prefill":
            for_each_rank = 4.5 if batch > 300 else 3
            reserved_mib += batch * (2 + (for_each_rank * layout.tp if layout.dp_attention else 0))
        if self.phase != "decode":
            reserved_mib += (
                _LATENT_PREFILL_GRAPHS_MIB if shape.attention[0].is_latent else _PREFILL_GRAPHS_MIB
            )
        if gib > 60:
            reserved_mib = max(reserved_mib, 10 * 1024)
        share = 1 - reserved_mib * _MIB / self.device.usable_bytes
        return share * _VISION_FACTOR if shape.parameters.vision and self.phase != "decode" else share
