"""The sizes of a model that decide what it needs of a GPU's memory."""

from dataclasses import dataclass

DTYPE_BYTES = {"float32": 4, "float": 4, "bfloat16": 2, "bf16": 2, "float16": 2, "half": 2}


class Unknown(Exception):
    """Nothing can be predicted. The text says why, as a clause that follows "because"."""


@dataclass(frozen=True)
class Attention:
    """A layer that caches something for each token."""

    heads: int
    kv_heads: int  # latent attention has one, which every GPU holds
    width: int  # the values that one KV head caches for a token: its key and value, or the latent
    window: int | None = None  # the tokens that it looks back over, if not all
    is_latent: bool = False
    index_width: int = 0  # of the key by which sparse attention picks its tokens
    picked: int | None = None  # how many tokens sparse attention picks


@dataclass(frozen=True)
class Recurrence:
    """A Mamba or linear-attention layer, which keeps a state of one size for each request."""

    conv_values: int  # these have the model's type
    state_values: int
    value_bytes: int | None  # of one of those, unless the config leaves it to the engine


Layer = Attention | Recurrence | None  # None caches nothing


@dataclass(frozen=True)
class Parts:
    """Parameters, or their bytes, by how a layout divides them."""

    attention: float = 0
    replicated: float = 0  # whole on each GPU, as are routers and latent attention's projections down
    mlp: float = 0  # with the shared experts
    experts: float = 0
    embeddings: float = 0  # with the output head
    vision: float = 0

    @property
    def total(self) -> float:
        return sum(vars(self).values())

    def __add__(self, other: "Parts") -> "Parts":
        return Parts(**{name: size + getattr(other, name) for name, size in vars(self).items()})

    def __mul__(self, factor: float) -> "Parts":
        return Parts(**{name: size * factor for name, size in vars(self).items()})


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: tuple[Layer, ...]
    hidden_size: int
    context: int | None
    parameters: Parts
    weights: Parts  # in bytes, as the checkpoint stores them
    value_bytes: int  # of a value that is not quantised
    quantization: str | None = None  # of the weights, such as `fp8`, `nvfp4` or `int4`
    quantization_block: int | None = None  # the rows and columns that share a scale
    kv_dtype: str | None = None  # if the checkpoint asks for a quantised cache
    has_tied_embeddings: bool = False
    experts: int = 0
    active_experts: int = 0  # for each token
    expert_width: int = 0
    mtp_layers: int = 0  # its own draft layers, which are in none of the other fields
    mtp_weights: Parts = Parts()  # of one of them

    @property
    def attention(self) -> list[Attention]:
        return [layer for layer in self.layers if isinstance(layer, Attention)]

    @property
    def active_parameters(self) -> float:
        """Those that each token of text is multiplied by. The input embedding is only looked up."""
        parts = self.parameters
        head = parts.embeddings if self.has_tied_embeddings else parts.embeddings / 2
        experts = parts.experts * self.active_experts / self.experts if self.experts else 0
        return parts.attention + parts.replicated + parts.mlp + experts + head
