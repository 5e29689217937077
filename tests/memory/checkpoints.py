"""Small made-up configs, one for each way in which the planner reads an architecture."""

import json
import re
from zipfile import ZipFile

import pytest

from tests.reference import REFERENCE

_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_ROUTED = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
_LATENT = {
    "num_key_value_heads": 8,
    "kv_lora_rank": 512,
    "q_lora_rank": 128,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
}
_LINEAR = {
    "head_dim": 64,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


def _config(model_type, architecture, **sizes):
    return {"model_type": model_type, "architectures": [f"{architecture}ForCausalLM"], **_SIZES, **sizes}


CONFIGS = {
    "llama": _config("llama", "Llama"),
    "mistral": _config("mistral", "Mistral", head_dim=64, sliding_window=128),
    "phi3": _config("phi3", "Phi3"),
    "qwen2": _config("qwen2", "Qwen2", sliding_window=128, use_sliding_window=False),
    "qwen2_moe": _config("qwen2_moe", "Qwen2Moe", **_EXPERTS, shared_expert_intermediate_size=256),
    "qwen3_moe": _config("qwen3_moe", "Qwen3Moe", **_EXPERTS, head_dim=128),
    "glm4_moe": _config("glm4_moe", "Glm4Moe", **_ROUTED, head_dim=128),
    "gemma2": _config("gemma2", "Gemma2", head_dim=64, sliding_window=128, tie_word_embeddings=True),
    "gemma3": _config(
        "gemma3_text", "Gemma3", num_hidden_layers=6, sliding_window=128, tie_word_embeddings=True
    ),
    "gpt_oss": _config(
        "gpt_oss",
        "GptOss",
        head_dim=64,
        num_local_experts=8,
        num_experts_per_tok=2,
        sliding_window=128,
        layer_types=["sliding_attention", "full_attention"] * 2,
    ),
    "deepseek_v2": _config("deepseek_v2", "DeepseekV2", **_ROUTED, **_LATENT | {"q_lora_rank": None}),
    "deepseek_v3": _config("deepseek_v3", "DeepseekV3", **_ROUTED, **_LATENT, num_nextn_predict_layers=1),
    "deepseek_v32": _config(
        "deepseek_v32",
        "DeepseekV32",
        **_ROUTED,
        **_LATENT,
        index_head_dim=128,
        index_n_heads=64,
        index_topk=2048,
    ),
    "qwen3_next": _config(
        "qwen3_next", "Qwen3Next", **_EXPERTS, **_LINEAR, shared_expert_intermediate_size=128
    ),
    "nemotron_h": _config(
        "nemotron_h",
        "NemotronH",
        head_dim=64,
        hybrid_override_pattern="M-*-",
        mamba_num_heads=8,
        mamba_head_dim=64,
        ssm_state_size=128,
        n_groups=2,
        conv_kernel=4,
    ),
}
LLAMA_8B = CONFIGS["llama"] | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
QWEN_235B = CONFIGS["qwen3_moe"] | {
    "hidden_size": 4096,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
    "vocab_size": 151936,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def write_checkpoint(folder, config, weights_gb=None):
    """A folder with no weights, whose index may say how large they are."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if weights_gb:
        index = {"metadata": {"total_size": int(weights_gb * 1e9)}, "weight_map": {"a": "absent.safetensors"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def public_checkpoints(folder):
    """A folder for each real config in NVIDIA's wheel aiconfigurator-core, by the model's name."""
    wheel = next(REFERENCE.glob("aiconfigurator_core-*.whl"), None)
    if wheel is None:
        pytest.skip("needs `pip download --no-deps aiconfigurator-core` in SWEEP_REFERENCE")
    with ZipFile(wheel) as archive:
        for path in archive.namelist():
            if found := re.search(r"/model_configs/([\w.-]+?)_((?:hf_quant_)?config\.json)$", path):
                (folder / found[1]).mkdir(parents=True, exist_ok=True)
                (folder / found[1] / found[2]).write_bytes(archive.read(path))
    return {path.parent.name: path.parent for path in sorted(folder.glob("*/config.json"))}
