"""Reads the layers of the architectures that we know from a config.json.

An architecture is listed only once its cache has been compared with an engine's. A new one often has the
usual keys and yet caches something else, so any other is unknown.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from sweep.memory.shape import DTYPE_BYTES, Attention, Layer, Parts, Recurrence

Config = Mapping[str, Any]
Block = tuple[Layer, Parts]  # what a layer caches, and its parameters
_FLOAT32 = 4


def size(config: Config, *names: str, default: int | None = None) -> int:
    """The first of these keys that is set. Each family has its own name for the same size."""
    value = next((config[name] for name in names if config.get(name) is not None), default)
    if not isinstance(value, int) or value < 0:
        raise KeyError(names[0])
    return value


def experts_of(config: Config) -> tuple[int, int, int]:
    """How many routed experts a layer has, how many of them a token uses, and their width."""
    count = size(config, "n_routed_experts", "num_experts", "num_local_experts", default=0)
    if not count:
        return 0, 0, 0
    active = size(config, "num_experts_per_tok", "num_experts_per_token", "top_k_experts")
    return count, active, size(config, "moe_intermediate_size", "intermediate_size")


def layer_count(config: Config) -> int:
    pattern = config.get("layers_block_type") or config.get("hybrid_override_pattern")
    return len(pattern) if pattern else size(config, "num_hidden_layers")


def _mlp(config: Config, number: int) -> Parts:
    hidden, (count, _, width) = size(config, "hidden_size"), experts_of(config)
    dense = ("dense_intermediate_size", "intermediate_size_mlp", "intermediate_size")
    if not (count and _has_experts(config, number)):
        return Parts(mlp=3 * hidden * size(config, *dense))
    if config.get("enable_moe_block") or "intermediate_size_mlp" in config:  # Gemma 4 and Llama 4
        shared = size(config, "intermediate_size")
    else:
        usual = width * size(config, "n_shared_experts", "num_shared_experts", default=0)
        shared = size(config, "shared_expert_intermediate_size", "shared_intermediate_size", default=usual)
    inputs = size(config, "routed_expert_hidden_size", default=hidden)
    projections = 2 * hidden * inputs if inputs != hidden else 0
    return Parts(
        replicated=hidden * count + projections, mlp=3 * hidden * shared, experts=3 * inputs * width * count
    )


def _has_experts(config: Config, number: int) -> bool:
    if isinstance(listed := config.get("moe_layer_freq"), list):
        return bool(listed[number])
    if number < size(config, "first_k_dense_replace", default=0):
        return False
    step = size(config, "decoder_sparse_step", "interleave_moe_layer_step", default=1)
    return (number + 1) % step == 0 and number not in (config.get("mlp_only_layers") or ())


def _grouped_query(
    config: Config, window: int | None = None, index_width: int = 0, picked: int | None = None
) -> Block:
    hidden, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
    kv_heads = size(config, "num_key_value_heads", default=heads)
    key = size(config, "head_dim", "attention_head_dim", default=hidden // heads)
    value = size(config, "v_head_dim", default=key)
    gate = heads * value if config.get("attn_output_gate") else 0
    parameters = Parts(attention=hidden * ((heads + kv_heads) * (key + value) + gate))
    return Attention(heads, kv_heads, key + value, window, index_width=index_width, picked=picked), parameters


def _latent(config: Config, number: int) -> Block:
    hidden, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
    rank, query_rank = size(config, "kv_lora_rank"), size(config, "q_lora_rank", default=0)
    rope, nope, value = (size(config, f"{name}_head_dim") for name in ("qk_rope", "qk_nope", "v"))
    up = heads * ((query_rank or hidden) * (nope + rope) + rank * (nope + value) + value * hidden)
    down = hidden * (query_rank + rank + rope)
    index_width = size(config, "index_head_dim") if _has_indexer(config, number) else 0
    down += index_width * (hidden + query_rank * size(config, "index_n_heads", default=0))
    picked = size(config, "index_topk", default=0) or None
    layer = Attention(heads, 1, rank + rope, is_latent=True, index_width=index_width, picked=picked)
    return layer, Parts(attention=up, replicated=down)


def _has_indexer(config: Config, number: int) -> bool:
    """Some layers of a sparse model use the tokens that an earlier layer picked."""
    if "index_topk" not in config:
        return False
    if kinds := config.get("indexer_types"):
        return bool(kinds[number] != "shared")
    if pattern := config.get("index_topk_pattern"):
        return bool(pattern[number] != "S")
    first = size(config, "index_skip_topk_offset", default=2) - 1
    return max(number - first, 0) % size(config, "index_topk_freq", default=1) == 0


def _window(config: Config, number: int) -> int | None:
    if config.get("use_sliding_window") is False or not config.get("sliding_window"):
        return None
    if kinds := config.get("layer_types"):
        slides = kinds[number] == "sliding_attention"
    elif period := config.get("sliding_window_pattern"):
        slides = (number + 1) % period != 0
    else:
        slides = number >= size(config, "max_window_layers", default=0)
    return size(config, "sliding_window") if slides else None


def _llama(config: Config, number: int) -> Block:
    return _grouped_query(config, _window(config, number))


def _llama4(config: Config, number: int) -> Block:
    """The layers that have rotary embeddings attend within a chunk."""
    listed = config.get("no_rope_layers")
    has_rope = listed[number] if listed else (number + 1) % 4 != 0
    return _grouped_query(config, config.get("attention_chunk_size") if has_rope else None)


def _gemma(period: int) -> Callable[[Config, int], Block]:
    """Its configs leave out what is at its default."""
    defaults = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}
    return lambda config, number: _llama({**defaults, "sliding_window_pattern": period, **config}, number)


def _gemma4(config: Config, number: int) -> Block:
    window = _window(config, number)
    if not window:
        heads = size(config, "num_global_key_value_heads", "num_key_value_heads")
        config = {**config, "head_dim": size(config, "global_head_dim"), "num_key_value_heads": heads}
    layer, parameters = _grouped_query(config, window)
    is_borrowed = number >= layer_count(config) - size(config, "num_kv_shared_layers", default=0)
    return None if is_borrowed else layer, parameters


def _mimo_v2(config: Config, number: int) -> Block:
    if not config["hybrid_layer_pattern"][number]:
        return _grouped_query(config)
    own = {name.removeprefix("swa_"): value for name, value in config.items() if name.startswith("swa_")}
    return _grouped_query({**config, **own}, size(config, "sliding_window"))


def _minimax_m3(config: Config, number: int) -> Block:
    sparse = config["sparse_attention_config"]
    if not sparse["sparse_attention_freq"][number]:
        return _grouped_query(config)
    keys = 1 if sparse["sparse_disable_index_value"][number] else 2
    picked = size(sparse, "sparse_topk_blocks", default=0) * size(sparse, "sparse_block_size", default=0)
    return _grouped_query(config, index_width=keys * size(sparse, "sparse_index_dim"), picked=picked or None)


def _state_value_bytes(config: Config) -> int | None:
    return DTYPE_BYTES.get(str(config.get("mamba_ssm_dtype") or config.get("mamba_ssm_cache_dtype")))


def _gated_delta_net(config: Config, number: int) -> Block:
    if kinds := config.get("layer_types"):
        is_full = kinds[number] == "full_attention"
    else:
        is_full = (number + 1) % size(config, "full_attention_interval") == 0
    if is_full:
        return _grouped_query({"attn_output_gate": True, **config})
    key_width = size(config, "linear_key_head_dim")
    keys = size(config, "linear_num_key_heads") * key_width
    values = size(config, "linear_num_value_heads") * size(config, "linear_value_head_dim")
    conv = (2 * keys + values) * (size(config, "linear_conv_kernel_dim") - 1)
    parameters = Parts(attention=size(config, "hidden_size") * (2 * keys + 3 * values))
    return Recurrence(conv, values * key_width, _state_value_bytes(config)), parameters


def _kimi_linear(config: Config, number: int) -> Block:
    linear = config["linear_attn_config"]
    if number + 1 not in linear["kda_layers"]:
        return _latent(config, number)
    head = size(linear, "head_dim")
    width = size(linear, "num_heads") * head
    conv = 3 * width * (size(linear, "short_conv_kernel_size") - 1)
    projections = 5 if linear.get("use_full_rank_gate") else 4
    parameters = Parts(attention=size(config, "hidden_size") * width * projections)
    return Recurrence(conv, width * head, _FLOAT32), parameters


def _nemotron_h(config: Config, number: int) -> Block:
    """Each layer is only one of Mamba, attention, an MLP and experts, and its MLPs have no gate."""
    kind = (config.get("layers_block_type") or config["hybrid_override_pattern"])[number]
    hidden = size(config, "hidden_size")
    if kind in ("*", "attention"):
        return _grouped_query(config)
    if kind in ("-", "mlp"):
        return None, Parts(mlp=2 * hidden * size(config, "intermediate_size"))
    if kind in ("E", "moe"):
        count, _, width = experts_of(config)
        inputs = size(config, "moe_latent_size", default=hidden)
        return None, Parts(
            replicated=hidden * count + (2 * hidden * inputs if inputs != hidden else 0),
            mlp=2 * hidden * size(config, "moe_shared_expert_intermediate_size"),
            experts=2 * inputs * width * count,
        )
    if kind not in ("M", "mamba"):
        raise ValueError(kind)
    width = size(config, "mamba_num_heads") * size(config, "mamba_head_dim")
    state = size(config, "ssm_state_size")
    conv = width + 2 * size(config, "n_groups") * state
    value_bytes = _state_value_bytes(config) or _FLOAT32
    layer = Recurrence(conv * (size(config, "conv_kernel") - 1), width * state, value_bytes)
    return layer, Parts(attention=hidden * (conv + 2 * width))


def _with_mlp(mixer: Callable[[Config, int], Block]) -> Callable[[Config, int], Block]:
    def block(config: Config, number: int) -> Block:
        layer, parameters = mixer(config, number)
        return layer, parameters + _mlp(config, number)

    return block


def draft_layer(layers: list[Attention]) -> Attention:
    """What one of a model's own draft layers caches. It always has an indexer of its own."""
    return replace(layers[-1], index_width=max(layer.index_width for layer in layers))


_FAMILIES = {
    _llama: "llama mistral mixtral phi3 qwen2 qwen2_moe qwen3 qwen3_moe qwen3_vl qwen3_vl_moe "
    "glm4_moe gpt_oss minimax_m2",
    _llama4: "llama4",
    _gemma(period=2): "gemma2",
    _gemma(period=6): "gemma3",
    _gemma4: "gemma4",
    _mimo_v2: "mimo_v2_flash",
    _minimax_m3: "minimax_m3 minimax_m3_vl",
    _latent: "deepseek_v2 deepseek_v3 deepseek_v32 glm_moe_dsa kimi_k2",
    _gated_delta_net: "qwen3_next qwen3_5 qwen3_5_moe",
    _kimi_linear: "kimi_linear",
}
# For each `model_type`, what reads one of its layers.
BLOCKS = {name: _with_mlp(mixer) for mixer, names in _FAMILIES.items() for name in names.split()}
BLOCKS["nemotron_h"] = _nemotron_h
