"""A checkpoint's own account of its size: its config.json, and the files of its weights."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import isclose
from typing import Any

from sweep.memory.architectures import BLOCKS, Config, experts_of, layer_count, size
from sweep.memory.quantization import WEIGHT_BYTES, Quantization, quantization_of
from sweep.memory.shape import DTYPE_BYTES, Parts, Shape, Unknown

_TEXT_KEYS = ("text_config", "transformer_layer_config")  # the second is a draft model's
_MAX_LAYERS = 10_000
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    config: dict[str, Any] = field(default_factory=dict, repr=False)
    file_bytes: int | None = None  # of the files that hold its weights
    index_bytes: int | None = None  # what its index says that they hold
    unread: str | None = None  # why it has no `config`

    @property
    def text_config(self) -> Config:
        inner = next((each for each in map(self.config.get, _TEXT_KEYS) if isinstance(each, dict)), {})
        return self.config | inner

    @property
    def is_quantised(self) -> bool:
        return bool(self.text_config.get("quantization_config"))

    @property
    def has_host_tables(self) -> bool:
        """Whether it has n-gram embeddings, which are large and which the engines may keep off the GPUs."""
        return any(map(self.text_config.get, ("engram_layer_ids", "ple_layer_ids")))

    @property
    def value_bytes(self) -> int:
        config = self.text_config
        return DTYPE_BYTES.get(str(config.get("dtype") or config.get("torch_dtype")), 2)

    @cached_property
    def shape(self) -> Shape:
        """Raises `Unknown` if there is no config, or we do not know its architecture."""
        if self.unread:
            raise Unknown(self.unread)
        try:
            return self._read_shape()
        except _MALFORMED as error:
            detail = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise Unknown(f"its config.json is not as its architecture's usually is ({detail})") from None

    def with_overrides(self, overrides: Config) -> "Checkpoint":
        """The model that an engine builds when a flag changes its config. The files may no longer match."""
        if not overrides or self.unread:
            return self
        config = self.config | dict(overrides)
        for key in _TEXT_KEYS:
            if isinstance(self.config.get(key), dict) and isinstance(overrides.get(key), dict):
                config[key] = self.config[key] | overrides[key]
        changed, bare = Checkpoint(self.name, config), Checkpoint(self.name, self.config)
        try:
            is_same_size = changed.shape.weights == bare.shape.weights
        except Unknown:
            is_same_size = False
        return replace(self, config=config) if is_same_size else changed

    def _read_shape(self) -> Shape:
        config = self.text_config
        architecture = str(config.get("model_type") or self.config.get("model_type")).removesuffix("_text")
        if architecture not in BLOCKS:
            raise Unknown(f"its architecture ({architecture}) is not one that the planner knows")
        if not 0 < (count := layer_count(config)) <= _MAX_LAYERS:
            raise ValueError(f"it has {count} layers")
        blocks = [BLOCKS[architecture](config, number) for number in range(count)]
        hidden = size(config, "hidden_size")
        is_gemma = architecture.startswith("gemma")
        is_tied = bool(config.get("tie_word_embeddings", is_gemma))
        vocabulary = size(config, "vocab_size", default=262_208 if is_gemma else None)
        ends = Parts(embeddings=vocabulary * hidden * (1 if is_tied else 2), vision=_vision(config))
        parameters = sum((each for _, each in blocks), ends)
        quantization = quantization_of(config.get("quantization_config") or {})
        mtp_layers = min(size(config, "num_nextn_predict_layers", "mtp_num_hidden_layers", default=0), count)
        weights, mtp = (self._in_bytes(parts, quantization) for parts in (parameters, blocks[-1][1]))
        scale = self._scale(parameters, weights, mtp * mtp_layers, quantization)
        experts, active_experts, expert_width = experts_of(config)
        shape = Shape(
            architecture=architecture,
            layers=tuple(layer for layer, _ in blocks),
            hidden_size=hidden,
            context=size(config, "max_position_embeddings", default=0) or None,
            parameters=parameters,
            weights=weights * scale,
            value_bytes=self.value_bytes,
            quantization=quantization.mlp,
            quantization_block=quantization.block,
            kv_dtype=quantization.kv_dtype,
            has_tied_embeddings=is_tied,
            experts=experts,
            active_experts=active_experts,
            expert_width=expert_width,
            mtp_layers=mtp_layers,
            mtp_weights=mtp * scale,
        )
        if not shape.attention or not all(layer.kv_heads and layer.width for layer in shape.attention):
            raise ValueError("it has no attention")
        return shape

    def _in_bytes(self, parameters: Parts, quantization: Quantization) -> Parts:
        mlp, attention = (
            WEIGHT_BYTES.get(str(name), self.value_bytes)
            for name in (quantization.mlp, quantization.attention)
        )
        return replace(
            parameters * self.value_bytes,
            attention=parameters.attention * attention,
            replicated=parameters.replicated * attention,
            mlp=parameters.mlp * mlp,
            experts=parameters.experts * mlp,
        )

    def _scale(self, parameters: Parts, weights: Parts, mtp: Parts, quantization: Quantization) -> float:
        """The config says how the bytes are divided, and the files say how many there are."""
        stored = self.file_bytes or self.index_bytes
        is_counted = quantization.mlp is None or quantization.mlp in WEIGHT_BYTES
        if not is_counted and not stored:
            raise Unknown(f"its quantisation ({quantization.mlp}) is not one that the planner knows")
        # The index of some quantised checkpoints gives the size that they had before.
        is_stale = quantization.mlp and (stored or 0) >= parameters.total * self.value_bytes
        if not stored or (is_counted and is_stale and not self.file_bytes):
            return 1
        scale = stored / (weights + mtp).total
        # A fine-tune may be saved in float32 under its original's config. It is loaded in 16 bits.
        is_float32 = not quantization.mlp and isclose(scale * self.value_bytes, 4, rel_tol=0.05)
        return scale * self.value_bytes / 4 if is_float32 else scale


def _vision(config: Config) -> int:
    """Roughly, as an encoder is a small part of its model."""
    vision = config.get("vision_config") or {}
    layers = size(vision, "depth", "num_hidden_layers", "vt_num_hidden_layers", default=0)
    return 12 * layers * size(vision, "hidden_size", "vt_hidden_size", default=0) ** 2
