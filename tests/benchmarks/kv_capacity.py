"""Compares the KV capacity that `plan` predicts with what real engines report.

python -m tests.benchmarks.kv_capacity FOLDER hardware=h100 [overrides]

It boots vLLM and SGLang on a grouped-query shape and a latent-attention shape, with random weights, so no
checkpoint is downloaded. The shapes are those of Llama-3-8B and DeepSeek-V2-Lite, or tiny with hardware=cpu.
A host that cannot download the engines can use an installed one, with runtime=host and engine=NAME.
"""

import json
import subprocess
import sys
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from sweep.plan.plan import make_plan
from sweep.store.results import Results
from tests.memory.checkpoints import CONFIGS, LLAMA_8B, write_checkpoint

MAX_ERROR = 0.1
DEEPSEEK_16B = CONFIGS["deepseek_v2"] | {
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "vocab_size": 102400,
}
EXPERIMENT = """
model: [grouped_query, latent]
engine: [vllm, sglang]
runtime: venv
workload: brief
prompt_format: ids
server: {args: {load-format: dummy}}
grid:
  one: {isl: 64, osl: 16, concurrency: 1}
"""


def write_tokenizer(folder, size):
    """Every id has a word, since random weights may give any."""
    words = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"Ġ{number}" for number in range(10, 10 + size - len(words))]
    tokenizer = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_experiment(folder, is_tiny):
    shapes = (CONFIGS["llama"], CONFIGS["deepseek_v2"]) if is_tiny else (LLAMA_8B, DEEPSEEK_16B)
    for group in ("model", "exp"):
        (folder / "conf" / group).mkdir(parents=True, exist_ok=True)
    for name, config in zip(("grouped_query", "latent"), shapes, strict=True):
        checkpoint = write_checkpoint(folder / name, config)
        write_tokenizer(checkpoint, config["vocab_size"])
        (folder / f"conf/model/{name}.yaml").write_text(f"checkpoint: {checkpoint}\nprecision: bf16\n")
    (folder / "conf/exp/kv_capacity.yaml").write_text(EXPERIMENT)
    return folder / "conf"


def compare(folder, *overrides):
    """Prints a line for each server, and returns whether all were within `MAX_ERROR`."""
    conf = write_experiment(folder, is_tiny="hardware=cpu" in overrides)
    settings = ["+exp=kv_capacity", f"results_dir={folder / 'results'}", *overrides]
    subprocess.run([sys.executable, "-m", "sweep", "--config-dir", str(conf), *settings], check=False)
    boots = {row["server_id"]: row for row in Results.open(folder / "results").boots}
    print("| Shape | Engine | Predicted | Reported | Error |")
    errors = []
    for server in (work.server for work in make_plan(settings, conf).works):
        boot, predicted = boots.get(server.id, {}), server.fit.kv_tokens
        reported = boot.get("kv_capacity_tokens")
        errors.append(predicted / reported - 1 if predicted and reported else float("inf"))
        print(
            f"| {Path(server.model).name} | {server.engine} {boot.get('engine_version')} "
            f"| {predicted} | {reported} | {errors[-1]:+.1%} |"
        )
    return max(map(abs, errors)) <= MAX_ERROR


if __name__ == "__main__":
    sys.exit(not compare(Path(sys.argv[1]).absolute(), *sys.argv[2:]))
