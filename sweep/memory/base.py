"""How a worker uses each GPU's memory, as far as the engines do it alike."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from sweep.engines.base import Flags, Layout
from sweep.memory.shape import DTYPE_BYTES, Attention, Layer, Parts, Recurrence, Shape, Unknown

GIB = 2**30
_DRIVER_BYTES = 0.8 * GIB  # an H100 that is sold as 80 GB shows a program 79.2 GiB
_FP8 = ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla")
ROPE_WIDTH, _SCALE_EVERY = 64, 128  # in DeepSeek's formats for fp8 caches


@dataclass(frozen=True)
class Peaks:
    """What one GPU can do at the most, without sparsity."""

    memory_tb_s: float
    bf16_tflops: float
    fp8_tflops: float | None = None
    int8_tflops: float | None = None
    fp4_tflops: float | None = None
    not_for: tuple[str, ...] = ()  # words in the names of the type's other cards, whose peaks differ

    @property
    def bytes_per_s(self) -> float:
        return self.memory_tb_s * 1e12

    def flops(self, precision: str) -> float:
        """For a precision such as `mxfp8`. A GPU that lacks it multiplies in 16 bits."""
        narrow = {"fp4": self.fp4_tflops, "fp8": self.fp8_tflops, "int8": self.int8_tflops}
        tflops = next((peak for name, peak in narrow.items() if name in precision), None)
        return (tflops or self.bf16_tflops) * 1e12

    def apply_to(self, gpu_name: str | None) -> bool:
        words = (gpu_name or "").lower().split()
        return not any(word.lower() in words for word in self.not_for)


@dataclass(frozen=True)
class Device:
    """One GPU, or the CPU."""

    memory_gb: float | None = None  # as GPUs are sold, which is in GiB
    generation: str = "unknown"
    is_gpu: bool = True
    peaks: Peaks | None = None

    @property
    def usable_bytes(self) -> float:
        if not self.is_gpu:
            raise Unknown("on a CPU it depends on the node's free memory")
        if not self.memory_gb:
            raise Unknown("its GPU type has no memory_gb")
        return self.memory_gb * GIB - _DRIVER_BYTES


@dataclass(frozen=True)
class Cost:
    """The bytes that a request takes of one GPU's cache."""

    full: float = 0  # for each token
    windowed: float = 0  # for each of its last `window` tokens
    window: int = 0
    state: float = 0

    def of(self, tokens: float) -> float:
        return self.full * tokens + self.windowed * min(tokens, self.window) + self.state


@dataclass(frozen=True)
class Pool:
    size: float  # in bytes, on one GPU
    cost: Cost


@dataclass(frozen=True)
class Cache:
    """The KV cache of one data-parallel rank. A request needs room in each of its pools."""

    tokens: int  # as the engine counts them
    pools: tuple[Pool, ...]


@dataclass(frozen=True, kw_only=True)
class Memory(ABC):
    """All that a worker's flags say about memory. Workers that differ in other flags have equal ones."""

    share_flag: ClassVar[str]
    layout: Layout
    device: Device
    share: float | None  # of the GPU, for at least the weights and the cache
    dtype: str
    kv_dtype: str
    quantization: str | None  # applied as the weights are loaded
    requantises: bool  # it converts some layers as it loads them, even quantised ones, to an unknown size
    overrides: str  # of the config, as JSON
    context: int | None
    offloads_weights: bool
    token_shards: int  # with decode context parallelism, each GPU caches only some of the tokens
    uses_mtp: bool
    uses_windows: bool
    state_dtype: str

    @classmethod
    @abstractmethod
    def read(
        cls, flags: Flags, env: Mapping[str, str], layout: Layout, device: Device, release: Sequence[str]
    ) -> Self:
        """`release` holds the image and the requirements, either of which may name the engine's version."""

    @property
    @abstractmethod
    def gpus_of_a_copy(self) -> int:
        """The most GPUs that one copy of the weights may be divided among."""

    @abstractmethod
    def weights_on_a_gpu(self, weights: Parts) -> float: ...

    @abstractmethod
    def cache(self, shape: Shape, cost: Cost, weight_bytes: float) -> Cache:
        """The cache that is left beside `weight_bytes` on each GPU."""

    def layout_problem(self, shape: Shape) -> str | None:
        """Why the engine surely refuses to divide the model so."""
        tp = self.attention_tp
        for layer in dict.fromkeys(shape.attention):
            if layer.heads % tp:
                return f"its {layer.heads} attention heads cannot be divided among tp={tp}"
            if layer.kv_heads % tp and tp % layer.kv_heads:
                return f"its {layer.kv_heads} KV heads can be neither divided among tp={tp} nor copied evenly"
        if self.layout.pp > len(shape.layers):
            return f"its {len(shape.layers)} layers cannot be divided among pp={self.layout.pp}"
        return None

    def doubt(self, shape: Shape, cache: Cache) -> str | None:
        """Why the worker will probably not boot, though a prediction cannot be sure of it."""
        return None if cache.tokens else "its weights seem to leave no memory for the KV cache"

    @property
    def attention_tp(self) -> int:
        return 1 if self.layout.dp_attention else self.layout.tp

    def value_bytes(self, stored: int) -> int:
        """Unless they are told a type, both engines load float32 weights in 16 bits."""
        return DTYPE_BYTES.get(self.dtype, min(stored, 2))

    def kv_value_bytes(self, shape: Shape) -> int:
        dtype = shape.kv_dtype if self.kv_dtype == "auto" else self.kv_dtype
        if dtype is None:
            return self.value_bytes(shape.value_bytes)
        if dtype not in (*_FP8, *DTYPE_BYTES):
            raise Unknown(f"its type of KV cache ({dtype}) is not one that the planner knows")
        return DTYPE_BYTES.get(dtype, 1)

    def state_value_bytes(self, shape: Shape, layer: Recurrence) -> int:
        return DTYPE_BYTES.get(self.state_dtype) or layer.value_bytes or self.value_bytes(shape.value_bytes)

    def cost(self, shape: Shape, layers: Sequence[Layer]) -> Cost:
        """For the layers of one pipeline stage."""
        full = windowed = state = 0.0
        window = 0
        for layer in layers:
            if isinstance(layer, Recurrence):
                conv_bytes = layer.conv_values * self.value_bytes(shape.value_bytes)
                state_bytes = layer.state_values * self.state_value_bytes(shape, layer)
                state += (conv_bytes + state_bytes) / self.attention_tp
            elif layer and layer.window and self.uses_windows:
                windowed += self._token_bytes(shape, layer)
                window = max(window, layer.window)
            elif layer:
                full += self._token_bytes(shape, layer) / self.token_shards
        return Cost(full, windowed, window, state)

    def _token_bytes(self, shape: Shape, layer: Attention) -> int:
        value_bytes = self.kv_value_bytes(shape)
        if not layer.is_latent:
            heads = max(layer.kv_heads // self.attention_tp, 1)
            return heads * layer.width * value_bytes + layer.index_width * self.value_bytes(shape.value_bytes)
        index_bytes = _in_fp8_with_scales(layer.index_width)
        # Hopper's kernel for sparse attention keeps the rotary part of an fp8 cache in 16 bits.
        is_packed = self.kv_dtype == "fp8_ds_mla" or (is_sparse(shape) and self.device.generation == "hopper")
        if value_bytes == 1 and is_packed:
            return _in_fp8_with_scales(layer.width - ROPE_WIDTH) + 2 * ROPE_WIDTH + index_bytes
        return layer.width * value_bytes + index_bytes


def is_sparse(shape: Shape) -> bool:
    """Whether it has DeepSeek's sparse attention."""
    return any(layer.is_latent and layer.index_width for layer in shape.attention)


def _in_fp8_with_scales(width: int) -> int:
    return width + 4 * (width // _SCALE_EVERY)


def as_number(value: Any) -> float | None:
    """None for what is no positive number. The engine's own parser reports that."""
    try:
        return float(value) if 0 < float(value) < float("inf") else None
    except (TypeError, ValueError):
        return None
