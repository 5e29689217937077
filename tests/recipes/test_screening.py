"""What a published recipe may set."""

import pytest

from sweep.engines import get_engine
from sweep.recipes.base import PublishedRecipe
from sweep.recipes.screening import caution, flag_objection, variable_objection


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("worker-cls", "x"),
        ("worker-cl", "x"),  # the engines take the start of a name
        ("trust-remote", True),
        ("revision", "abc123"),
        ("tokenizer", "other"),
        ("config", "x"),
        ("api-key", "1"),
        ("allowed-local-media-path", "/"),
        ("enable-custom-logit-processor", True),
        ("otlp-traces-endpoint", "collector:4317"),
        ("chat-template", "{{ cycler.__init__ }}"),
        ("chat-template", "examples/../../etc/a.jinja"),
        ("reasoning-parser-plugin", "/tmp/x.py"),
        ("logits-processors", "evil.module:Class"),
        ("new-flag", "evil.module"),
        ("new-flag", "http://127.0.0.1"),
        ("new-flag", "--trust-remote-code"),
        ("new-flag", ["1", "$(isl)"]),
        ("new-flag", "???"),
        ("new-flag", "1..4"),
        ("_target_", "x"),
        ("hf-overrides", '{"auto_map": {"AutoModel": "x"}}'),
        ("hf-overrides", '{"_target_": "x"}'),
        ("hf-overrides", '{"${oc.env:HOME}": 1}'),
        ("hf-overrides", '{"a": "\\u002fetc"}'),
        ("hf-overrides", "{broken"),
        ("kv-transfer-config", '{"kv_connector_module_path": "x"}'),
        ("speculative-config", '{"model": "../weights"}'),
        ("compilation-config.backend", "evil.compile"),
    ],
)
def test_a_flag_is_left_out(flag, value):
    assert flag_objection(flag, value)


@pytest.mark.parametrize(
    "setting",
    [
        "LD_PRELOAD=1",
        "PYTHONPATH=1",
        "PYTHONSTARTUP=x",
        "BASH_ENV=x",
        "HF_ENDPOINT=x",
        "HF_HUB_OFFLINE=0",
        "HTTPS_PROXY=2130706433",
        "https_proxy=x",
        "HF_TOKEN=abcdef",
        "VLLM_PLUGINS=x",
        "VLLM_ALLOW_INSECURE_SERIALIZATION=1",
        "VLLM_NO_USAGE_STATS=0",
        "VLLM_USE_MODELSCOPE=true",
        "CUDA_VISIBLE_DEVICES=0",
        "FLASHINFER_NVCC=program",
        "FLASHINFER_CXX_LAUNCHER=program",
        "DG_JIT_NVCC_COMPILER=program",
        "FLASHINFER_EXTRA_LDFLAGS=-lx",
        "VLLM_NEW=/tmp/x",
        "VLLM_NEW=${oc.env:HF_TOKEN}",
    ],
)
def test_a_variable_is_left_out(setting):
    assert variable_objection(*setting.split("=", 1))


def test_an_image_cannot_pass_for_the_engines_own():
    recipe = PublishedRecipe(get_engine("vllm"), "a folder", "acme/Demo")
    recipe.add_strategy("one", [], {}, "vllm/../acme/image:1")
    assert recipe.strategies[0].image is None and "image is left out" in recipe.strategies[0].notes[0]


def test_settings_that_tune_an_engine_pass_in_silence():
    flags = {
        "gpu-memory-utilization": "0.9",
        "max-model-len": "-1",
        "tokenizer-mode": "mistral",
        "config-format": "mistral",
        "cuda-graph-bs": ["1", "2"],
        "compilation-config": '{"custom_ops": ["-rms_norm", "+quant"], "pass_config": {"a": true, "b": {}}}',
        "reasoning-config": '{"reasoning_end_str": "</think>"}',
    }
    assert [
        flag for flag, value in flags.items() if flag_objection(flag, value) or caution(flag, value)
    ] == []
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True,threshold:0.6", "GPU_MAX_HW_QUEUES": "2"}
    assert [name for name, value in env.items() if variable_objection(name, value)] == []


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("trust-remote-code", True),
        ("speculative-config", '{"model": "acme/Draft"}'),
        ("speculative-draft-model-path", "acme/Draft"),
        ("tool-parser-plugin", "parser.py"),
        ("chat-template", "examples/tools.jinja"),
    ],
)
def test_what_a_model_needs_passes_with_a_caution(flag, value):
    assert not flag_objection(flag, value) and caution(flag, value)
