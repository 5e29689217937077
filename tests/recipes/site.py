"""Made-up recipes, in the layout that vllm-project/recipes renders, and a made-up checkpoint."""

import json
from pathlib import Path

MODEL = "acme/Demo-FP8"
IMAGE = "vllm/vllm-openai:v0.36.0"
LAYOUTS = {
    "single_node_tp": "--tensor-parallel-size 8",
    "single_node_tep": "--enable-expert-parallel --tensor-parallel-size 8",
    "single_node_dep": "--enable-expert-parallel --data-parallel-size 8",
    "multi_node_tp": "--tensor-parallel-size 16 --nnodes 2 --node-rank 0 --master-addr $HEAD_IP",
}
# It has 61B parameters, and caches 192 KiB a token.
CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": 4096,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "intermediate_size": 8192,
    "moe_intermediate_size": 1024,
    "num_experts": 96,
    "num_experts_per_tok": 8,
    "vocab_size": 128_000,
    "max_position_embeddings": 32_768,
    "torch_dtype": "bfloat16",
}


def write_json(path: Path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def checkpoint(parent, name="Demo", **changes):
    write_json(parent / name / "config.json", CONFIG | changes)
    return str(parent / name)


def publish(site, name=MODEL, words=(), strategies=("single_node_tp",), extra=None, model=None, **keys):
    """`extra` has each strategy's own words, and `keys` are those of every rendering."""
    links = {strategy: f"/{name}/strategies/{strategy}.json" for strategy in strategies[1:]}
    for strategy in strategies:
        argv = ["vllm", "serve", name, *LAYOUTS[strategy].split(), *words, *(extra or {}).get(strategy, ())]
        is_multi = strategy.startswith("multi")
        rendering = {
            "hardware": "b200",
            "strategy": strategy,
            "variant": "default",
            "deploy_type": "multi_node" if is_multi else "single_node",
            "env": {},
            "docker_image": IMAGE,
            "command": "touch pwned",
            "head_argv" if is_multi else "argv": argv,
            "hardware_profile": {"brand": "NVIDIA", "generation": "blackwell"},
            "alternatives": {} if strategy in links else links,
        }
        write_json(site / links.get(strategy, f"/{name}/hw/b200.json")[1:], rendering | keys)
    facts = {"model": {"context_length": 32_768}, "variants": {"default": {"precision": "fp8"}}}
    write_json(site / f"{name}.json", facts | (model or {}))
    index = site / "models.json"
    write_json(index, [*(json.loads(index.read_text()) if index.exists() else []), {"hf_id": name}])
    return str(site)
