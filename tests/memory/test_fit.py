import json

import pytest

from sweep.engines.base import Layout
from sweep.memory.base import GIB, Device
from sweep.memory.checkpoint import Checkpoint
from sweep.memory.fit import fit_of
from sweep.memory.quantization import Quantization, quantization_of
from tests.memory.checkpoints import CONFIGS, LLAMA_8B, QWEN_235B

H100, H200, B200 = Device(80, "hopper"), Device(141, "hopper"), Device(180, "blackwell")
CPU = Device(is_gpu=False)
ENGINES = ["vllm", "sglang"]


def fit(config, engine="vllm", flags=None, device=H100, stored_gb=None, draft=None, release=(), **layout):
    checkpoint = Checkpoint("org/model", CONFIGS.get(str(config), config), stored_gb and stored_gb * 1e9)
    return fit_of(checkpoint, engine, Layout(**layout), device, flags, draft=draft, release=release)


def test_it_agrees_with_what_vllm_0_26_reported_on_an_h100():
    predicted = fit(LLAMA_8B, flags={"gpu-memory-utilization": 0.85})
    assert predicted.weight_bytes / GIB == pytest.approx(14.96, abs=0.01)
    assert predicted.kv_bytes_per_token == 131_072
    assert predicted.kv_tokens == pytest.approx(417_904, rel=0.02)


def test_vllm_takes_the_whole_gpu_from_0_34_on():
    def tokens(*release):
        return fit(LLAMA_8B, release=release).kv_tokens

    assert (
        tokens() == tokens("vllm==0.33.0") == fit(LLAMA_8B, flags={"gpu-memory-utilization": 0.92}).kv_tokens
    )
    assert tokens("vllm==0.34.0") == tokens("vllm/vllm-openai:v1.0.2") > 1.05 * tokens()


def test_sglang_sets_aside_more_for_a_larger_chunk_unless_it_is_given_a_share():
    chunk, share = {"chunked-prefill-size": 16384}, {"mem-fraction-static": 0.8}
    lost = fit(LLAMA_8B, "sglang").kv_tokens - fit(LLAMA_8B, "sglang", chunk).kv_tokens
    assert lost * 131_072 == pytest.approx(12 * GIB, rel=0.01)
    assert fit(LLAMA_8B, "sglang", share).kv_tokens == fit(LLAMA_8B, "sglang", share | chunk).kv_tokens


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("config", "layout", "flags", "expected"),
    [
        (QWEN_235B, {"tp": 4}, {}, 94 * 512),
        (QWEN_235B, {"tp": 8}, {}, 94 * 512),  # its four KV heads are copied
        (QWEN_235B, {"tp": 4, "pp": 4}, {}, 24 * 512),
        (QWEN_235B, {"tp": 8, "ep": 8, "dp_attention": True}, {}, 94 * 2048),
        (QWEN_235B, {"tp": 4}, {"kv-cache-dtype": "fp8_e4m3"}, 94 * 256),
        ("llama", {}, {"dtype": "float32"}, 4 * 512),
        ("deepseek_v3", {"tp": 8}, {}, 4 * 1152),
        ("deepseek_v3", {"tp": 8}, {"decode-context-parallel-size": 4, "dcp-size": 4}, 1152),
        ("deepseek_v32", {}, {"kv-cache-dtype": "fp8_e4m3"}, 4 * (656 + 132)),
    ],
)
def test_the_bytes_of_a_token_follow_the_layout_and_the_type(engine, config, layout, flags, expected):
    assert fit(config, engine, flags, H200, **layout).kv_bytes_per_token == expected


def test_data_parallel_ranks_have_a_cache_each():
    one, two = (fit(LLAMA_8B, "sglang", dp=ranks) for ranks in (1, 2))
    assert (two.kv_tokens, two.requests(1000)) == (2 * one.kv_tokens, 2 * one.requests(1000))


def test_only_vllm_divides_the_experts_among_dp_ranks():
    assert not fit(QWEN_235B, "vllm", device=H200, dp=4).refusal
    assert "do not fit in 1 GPU" in fit(QWEN_235B, "sglang", device=H200, dp=4).refusal


@pytest.mark.parametrize("engine", ENGINES)
def test_a_draft_model_takes_weights_and_cache(engine):
    draft = Checkpoint("org/draft", LLAMA_8B | {"num_hidden_layers": 1}, file_bytes=10**9)
    plain, drafting = fit(LLAMA_8B, engine), fit(LLAMA_8B, engine, draft=draft)
    assert drafting.kv_bytes_per_token == 33 * 4096
    assert drafting.weight_bytes - plain.weight_bytes == pytest.approx(10**9)
    unread = fit(LLAMA_8B, engine, draft=Checkpoint("org/draft", unread="it is gated"))
    assert (unread.kv_tokens, unread.unknown) == (None, "its draft model is org/draft, and it is gated")


@pytest.mark.parametrize(
    ("engine", "flags", "layers"),
    [
        ("vllm", {"speculative-config": {"method": "deepseek_mtp", "num_speculative_tokens": 1}}, 5),
        ("vllm", {"speculative-config.method": "ngram"}, 4),
        ("sglang", {"speculative-algorithm": "EAGLE"}, 5),
    ],
)
def test_a_models_own_draft_layer_counts_only_when_it_is_used(engine, flags, layers):
    predicted = fit("deepseek_v3", engine, flags, stored_gb=1)
    assert predicted.kv_bytes_per_token == layers * 1152
    assert predicted.weight_bytes == pytest.approx(1e9) if layers == 5 else predicted.weight_bytes < 0.9e9


@pytest.mark.parametrize(
    ("engine", "flags"),
    [("vllm", {"speculative-config.method": "mtp"}), ("sglang", {"speculative-algorithm": "EAGLE"})],
)
def test_another_copy_of_the_model_lends_only_its_draft_layer(engine, flags):
    copy = Checkpoint("org/original", CONFIGS["deepseek_v3"], 50e9)
    own, lent = (fit("deepseek_v3", engine, flags, stored_gb=50, draft=draft) for draft in (None, copy))
    assert lent == own and lent.kv_tokens


def test_a_window_and_a_state_make_a_request_cost_other_than_its_tokens():
    gib = {"kv-cache-memory-bytes": "1G", "enable-prefix-caching": False}
    assert fit("gpt_oss", flags=gib).requests(4096) == GIB // (1024 * 4096 + 1024 * 128)
    assert fit("qwen3_next", flags=gib).requests(100) == GIB // (100 * 512 + 3 * (6144 + 131_072))
    assert fit("qwen3_next", "sglang", {"max-mamba-cache-size": 30}).requests(100) == 10


def test_sglang_keeps_a_pool_for_the_sliding_layers():
    whole, usual = (fit("gpt_oss", "sglang", flags).kv_tokens for flags in ({"swa-full-tokens-ratio": 1}, {}))
    assert usual / whole == pytest.approx(2 / 1.8)
    assert (
        fit("gemma3", "sglang").kv_tokens == fit("gemma3", "sglang", {"swa-full-tokens-ratio": 0.1}).kv_tokens
    )


@pytest.mark.parametrize(
    ("config", "settings", "reason"),
    [
        (QWEN_235B, {"tp": 3}, "64 attention heads cannot be divided among tp=3"),
        (LLAMA_8B | {"num_attention_heads": 48}, {"tp": 6}, "8 KV heads"),
        ("llama", {"pp": 5}, "4 layers"),
        (LLAMA_8B, {"tp": 2, "ep": 2}, "no experts"),
        (QWEN_235B, {"tp": 2, "flags": {"gpu-memory-utilization": 0.7}}, "do not fit in 2 GPUs of 141 GB at"),
        ({"model_type": "new"}, {"stored_gb": 236}, "236 GB) do not fit in 1 GPU of 141 GB"),
    ],
)
def test_what_surely_cannot_boot_is_refused(config, settings, reason):
    assert reason in fit(config, device=H200, **settings).refusal


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (QWEN_235B, {"tp": 3, "ep": 3, "dp_attention": True}),
        (QWEN_235B, {"flags": {"cpu-offload-gb": 120}}),
        (QWEN_235B, {"flags": {"hf-overrides": {"num_hidden_layers": 4}}, "stored_gb": 236}),
        (LLAMA_8B, {"flags": {"quantization": "fp8"}, "stored_gb": 200}),
        (LLAMA_8B | {"dtype": "float32"}, {"stored_gb": 200}),
        ({"model_type": "new"}, {"stored_gb": 200, "flags": {"quantization": "fp8"}}),
        (QWEN_235B, {"engine": "sglang", "flags": {"quantization": "quark_mxfp4"}}),
        (LLAMA_8B, {"stored_gb": 200, "flags": {"quantization-config.linear": "fp8_per_block"}}),
        ({"model_type": "new"}, {"stored_gb": 200, "flags": {"quantization-config": {"moe": "mxfp4"}}}),
        ({"model_type": "new", "text_config": {"ple_layer_ids": [1]}}, {"stored_gb": 200}),
        (LLAMA_8B, {"stored_gb": 32.1, "device": Device(24)}),  # its files are in float32
        ({"model_type": "new", "num_attention_heads": 64}, {"tp": 3}),
        ("llama", {"tp": 3, "engine": "sglang", "device": CPU}),
    ],
)
def test_what_may_boot_is_not_refused(config, settings):
    assert fit(config, **{"device": H200} | settings).refusal is None


@pytest.mark.parametrize(
    ("config", "settings", "doubt"),
    [
        (LLAMA_8B | {"max_position_embeddings": 10**6}, {}, "Lower --max-model-len"),
        (LLAMA_8B, {"stored_gb": 84}, "no memory for the KV cache"),
        (QWEN_235B, {"engine": "sglang", "tp": 8}, "blocks of 128"),
        (QWEN_235B, {"engine": "sglang", "tp": 6, "ep": 6, "dp_attention": True}, "128 experts"),
    ],
)
def test_what_probably_cannot_boot_is_only_doubted(config, settings, doubt):
    predicted = fit(config, **settings)
    assert predicted.refusal is None and doubt in predicted.doubt


@pytest.mark.parametrize(
    ("config", "settings", "reason"),
    [
        (LLAMA_8B | {"model_type": "llama9"}, {}, "architecture (llama9)"),
        (LLAMA_8B | {"num_attention_heads": 0}, {}, "config.json"),
        (LLAMA_8B | {"hidden_size": "wide"}, {}, "hidden_size"),
        (LLAMA_8B | {"quantization_config": {"quant_method": "aqlm"}}, {}, "aqlm"),
        (LLAMA_8B, {"flags": {"kv-cache-dtype": "turboquant_k8v4"}}, "turboquant_k8v4"),
        (LLAMA_8B, {"flags": {"max-num-batched-tokens": "1e400"}}, "flags"),
        (LLAMA_8B, {"flags": {"hf-overrides": "{bad"}}, "flags"),
        (LLAMA_8B, {"flags": {"quantization-config.linear": "fp8_per_block"}}, "converted"),
        (LLAMA_8B, {"device": Device()}, "memory_gb"),
        (LLAMA_8B, {"device": CPU}, "CPU"),
        (LLAMA_8B, {"engine": "toy"}, "toy"),
    ],
)
def test_what_is_not_known_is_not_guessed(config, settings, reason):
    predicted = fit(config, **settings)
    assert (predicted.kv_tokens, predicted.requests(100), predicted.refusal) == (None, None, None)
    assert reason in predicted.unknown


@pytest.mark.parametrize("value", [None, 0, -1, "x", [], {}, [1], 10**30, 0.5, True])
def test_no_value_in_a_config_is_a_crash(value):
    for config in (CONFIGS["deepseek_v32"], CONFIGS["qwen3_next"], CONFIGS["nemotron_h"], QWEN_235B):
        for key in [*config, "text_config", "vision_config", "sliding_window"]:
            predicted = fit(json.loads(json.dumps(config | {key: value})))
            assert (predicted.kv_tokens is None) == (predicted.unknown is not None)


def test_flags_that_state_the_caches_size_are_believed():
    assert fit("llama", "sglang", {"max-total-tokens": 5000}, CPU).kv_tokens == 5000
    assert fit("llama", flags={"num-gpu-blocks-override": 512, "block-size": 32}).kv_tokens == 16_384


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, Quantization("fp8", "fp8", block=128)),
        ({"quant_method": "awq", "bits": 4}, Quantization("int4", "int4")),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["layers.*.self_attn"]}, Quantization("mxfp4")),
        (
            {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"},
            Quantization("nvfp4", "nvfp4", kv_dtype="fp8"),
        ),
        (
            {"config_groups": {"a": {"weights": {"type": "int", "num_bits": 4}}}, "ignore": ["re:.*attn.*"]},
            Quantization("int4"),
        ),
        (
            {"quantized_layers": {"0.mlp.experts": {"quant_algo": "NVFP4"}, "0.attn": {"quant_algo": "FP8"}}},
            Quantization("nvfp4", "fp8"),
        ),
    ],
)
def test_each_way_of_stating_a_quantisation_is_read(settings, expected):
    assert quantization_of(settings) == expected
