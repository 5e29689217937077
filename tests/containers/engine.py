"""The `vllm` of the test images: it reads its weights as an offline vLLM would, then runs the stand-in."""

import json
import os
import sys
from pathlib import Path

from sweep.rehearsal import server as stand_in


def read_weights(name, revision):
    folder = Path(name)
    if not folder.is_absolute():
        repository = Path(os.environ["HF_HUB_CACHE"], f"models--{name.replace('/', '--')}")
        branch = repository / "refs" / (revision or "main")
        folder = repository / "snapshots" / (branch.read_text() if branch.exists() else revision or "main")
    for shard in json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values():
        (folder / shard).read_bytes()
    print(f"Read the weights of {name}.", flush=True)


def value_of(flag):
    return sys.argv[sys.argv.index(flag) + 1] if flag in sys.argv else None


if __name__ == "__main__":
    read_weights(sys.argv[2], value_of("--revision"))
    if draft := json.loads(value_of("--speculative-config") or "{}"):
        read_weights(draft["model"], draft.get("revision"))
    gpus = [name for name in os.environ if name.startswith("STAND_IN_GPU_")]
    print(f"It was given {len(gpus)} GPUs.", flush=True)
    if Path("/version").read_text().endswith("slow"):
        os.environ["SWEEP_STAND_IN"] = "token_ms=100"
    stand_in.USUAL_REPLY = "#### 18"  # which answers each of the tests' GSM8K problems
    stand_in.main()
