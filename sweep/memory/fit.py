"""Whether a worker can boot, and what its KV cache should hold."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from sweep.core.words import counted
from sweep.engines.base import Flags, Layout
from sweep.memory.architectures import draft_layer
from sweep.memory.base import GIB, Cost, Device, Memory, Pool
from sweep.memory.checkpoint import Checkpoint
from sweep.memory.quantization import WEIGHT_BYTES, quantization_of
from sweep.memory.sglang import SglangMemory
from sweep.memory.shape import Layer, Parts, Shape, Unknown
from sweep.memory.vllm import VllmMemory

_ENGINES: dict[str, type[Memory]] = {"vllm": VllmMemory, "sglang": SglangMemory}
_SURELY = 0.97  # of the weights' predicted size is sure to be loaded


@dataclass(frozen=True)
class Fit:
    """What is predicted of one worker. Each text is a clause, with no full stop."""

    shape: Shape | None = field(default=None, repr=False)
    refusal: str | None = None  # why it surely cannot boot
    doubt: str | None = None  # why it probably cannot
    unknown: str | None = None  # why `kv_tokens` is None
    weight_bytes: int | None = None  # on each GPU, with the draft model's
    kv_bytes_per_token: int | None = None  # on each GPU
    kv_tokens: int | None = None  # of all its data-parallel ranks
    pools: tuple[Pool, ...] = field(default=(), repr=False)  # of each rank
    ranks: int = 1
    memory: Memory | None = field(default=None, repr=False)
    weights: Parts | None = field(default=None, repr=False)  # in bytes, once loaded, without a draft model

    def requests(self, tokens: float) -> int | None:
        """How many requests of this length the cache holds at once, if they share no prefix."""
        if self.kv_tokens is None:
            return None
        return self.ranks * min(int(pool.size // pool.cost.of(max(tokens, 1))) for pool in self.pools)


def fit_of(
    checkpoint: Checkpoint,
    engine: str,
    layout: Layout,
    device: Device,
    flags: Flags | None = None,
    *,
    env: Mapping[str, str] | None = None,
    draft: Checkpoint | None = None,
    release: Sequence[str] = (),
) -> Fit:
    """`flags` have canonical names. `release` is the image and requirements, which may name a version."""
    if engine not in _ENGINES:
        return Fit(unknown=f"the planner does not know how {engine} uses memory")
    try:
        memory = _ENGINES[engine].read(flags or {}, env or {}, layout, device, release)
        return _predict(memory, checkpoint, draft)
    except (OverflowError, ValueError) as error:  # the engine's own parser is what refuses such a value
        return Fit(unknown=f"one of its flags has a value that cannot be used ({error})")


@lru_cache(maxsize=1024)
def _predict(memory: Memory, checkpoint: Checkpoint, draft: Checkpoint | None) -> Fit:
    checkpoint = checkpoint.with_overrides(json.loads(memory.overrides))
    try:
        shape = checkpoint.shape
    except Unknown as why:
        refusal = _size_problem(memory, *_stored_weights(memory, checkpoint))
        return Fit(refusal=refusal, unknown=str(why), memory=memory)
    # On a CPU, SGLang pads the heads to suit any tp.
    if memory.device.is_gpu and (problem := memory.layout_problem(shape)):
        return Fit(shape, refusal=problem, unknown=problem, memory=memory)
    fit = Fit(shape, memory=memory, ranks=memory.layout.dp_ranks)
    try:  # each step adds what it can, so that all before an unknown one stands
        weights = _loaded(memory, shape, shape.weights)
        refusal = _size_problem(memory, weights.total, memory.weights_on_a_gpu(weights))
        fit = replace(fit, refusal=refusal, weights=weights)
        draft_layers, draft_weights = _draft(memory, shape, draft)
        cost = _fullest_stage(memory, shape, draft_layers)
        weight_bytes = memory.weights_on_a_gpu(weights + draft_weights)
        fit = replace(
            fit,
            refusal=_size_problem(memory, (weights + draft_weights).total, weight_bytes),
            weight_bytes=round(weight_bytes),
            kv_bytes_per_token=round(cost.full + cost.windowed),
        )
        if memory.offloads_weights:
            raise Unknown("some of its weights are kept off the GPUs")
        cache = memory.cache(shape, cost, weight_bytes)
    except Unknown as why:
        return replace(fit, unknown=str(why))
    return replace(
        fit, doubt=memory.doubt(shape, cache), kv_tokens=cache.tokens * fit.ranks, pools=cache.pools
    )


def _loaded(memory: Memory, shape: Shape, weights: Parts) -> Parts:
    """The bytes once they are on the GPUs, where flags may have changed their type."""
    if memory.requantises:
        raise Unknown("its weights are converted as they are loaded")
    if shape.quantization:
        return weights
    values = weights * (1 / shape.value_bytes)
    loaded = values * memory.value_bytes(shape.value_bytes)
    if not memory.quantization:
        return loaded
    name = str(quantization_of({"quant_method": memory.quantization}).mlp)
    if name not in WEIGHT_BYTES:
        raise Unknown(f"its quantisation ({name}) is not one that the planner knows")
    return replace(values * WEIGHT_BYTES[name], embeddings=loaded.embeddings, vision=loaded.vision)


def _stored_weights(memory: Memory, checkpoint: Checkpoint) -> tuple[float, float]:
    """With no shape, the least that the weights can take in all, and on one GPU."""
    if memory.requantises or checkpoint.has_host_tables:
        return 0, 0
    size: float = checkpoint.file_bytes or checkpoint.index_bytes or 0
    if not checkpoint.is_quantised:
        value_bytes = min(WEIGHT_BYTES.values()) if memory.quantization else 2
        size *= value_bytes / checkpoint.value_bytes
    return size, size / memory.gpus_of_a_copy


def _size_problem(memory: Memory, total: float, on_a_gpu: float) -> str | None:
    device, share, gpus = memory.device, memory.share or 1, memory.gpus_of_a_copy
    if memory.offloads_weights or not (device.is_gpu and device.memory_gb):
        return None
    room = device.memory_gb * GIB * share
    if on_a_gpu * _SURELY <= room:
        return None
    offered = f"{counted(gpus, 'GPU')} of {device.memory_gb:g} GB"
    text = f"the weights ({total / 1e9:.4g} GB) do not fit in {offered}"
    if share < 1:
        text += f" at --{memory.share_flag} {share:g}"
    if total <= room * gpus:
        text += f", as this layout puts {on_a_gpu / 1e9:.4g} GB on each"
    return text


def _draft(memory: Memory, shape: Shape, draft: Checkpoint | None) -> tuple[Sequence[Layer], Parts]:
    if draft:
        try:
            drafter = draft.shape
        except Unknown as why:
            raise Unknown(f"its draft model is {draft.name}, and {why}") from None
        # Of another copy of the model, such as its original, only the draft layers are loaded.
        if len(drafter.layers) != len(shape.layers) or not (memory.uses_mtp or drafter.mtp_layers):
            return drafter.layers, drafter.weights
        shape = drafter
    elif not memory.uses_mtp:
        return (), Parts()
    count = shape.mtp_layers or 1
    return [draft_layer(shape.attention)] * count, _loaded(memory, shape, shape.mtp_weights * count)


def _fullest_stage(memory: Memory, shape: Shape, draft_layers: Sequence[Layer]) -> Cost:
    """Every stage of a pipeline caches the same tokens, so the one with the most to cache decides."""
    count, stages = len(shape.layers), memory.layout.pp
    layers = [shape.layers[count * n // stages : count * (n + 1) // stages] for n in range(stages)]
    layers[-1] += tuple(draft_layers)
    return max((memory.cost(shape, each) for each in layers), key=lambda cost: cost.full + cost.windowed)
