"""SmolLM2 on a real engine on the CPU, as it is or with a fault planted in it."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from sweep.core.target import Target

# Each runs in the engine's Python, on the weight `w` that is called `name`.
IN_WEIGHTS = {
    "rounded": """
    if name.endswith("proj.weight"):  # to 6 bits, with a scale for each row
        step = w.abs().amax(1, keepdim=True) / 31
        w = (w / step).round() * step""",
    "layer": """
    if name == "model.layers.15.mlp.down_proj.weight":
        w = w / 2""",
}
REWRITE = """
import sys
from safetensors.torch import load_file, save_file
weights = load_file(sys.argv[1])
for name, stored in weights.items():
    w = stored.float(){}
    weights[name] = w.to(stored.dtype)
save_file(weights, sys.argv[2], metadata={{"format": "pt"}})
"""
FLAGS = {
    "sglang": "-m sglang.launch_server --device cpu --attention-backend torch_native "
    "--skip-server-warmup --max-total-tokens 16384 --context-length 2048 --model-path",
    "vllm": "-m vllm.entrypoints.openai.api_server --enforce-eager --max-model-len 2048 --model",
}
# Each is added to the engine's llama.py, and turns a decoded token's query and key one position too far.
IN_DECODE = {
    "sglang": """
def _late(self, positions, hidden_states, forward_batch, sound=LlamaAttention.forward):
    return sound(self, positions + int(forward_batch.forward_mode.is_decode()), hidden_states, forward_batch)
LlamaAttention.forward = _late
""",
    "vllm": """
def _late(self, positions, hidden_states, sound=LlamaAttention.forward):
    from vllm.forward_context import get_forward_context
    if metadata := get_forward_context().attn_metadata:
        starts = metadata[self.attn.layer_name].query_start_loc
        positions = positions.clone()
        positions[starts[:-1][starts.diff() == 1].long()] += 1
    return sound(self, positions, hidden_states)
LlamaAttention.forward = _late
""",
}
LLAMA = {"sglang": "srt/models/llama.py", "vllm": "model_executor/models/llama.py"}
FAULTS = (*IN_WEIGHTS, "rope", "decode")


def plant(fault, engine, python, checkpoint, folder):
    """Puts the model in `folder`/model, and any changed engine in `folder` itself."""
    model = Path(shutil.copytree(checkpoint, folder / "model"))
    if fault in IN_WEIGHTS:
        files = checkpoint / "model.safetensors", model / "model.safetensors"
        subprocess.run([python, "-c", REWRITE.format(IN_WEIGHTS[fault]), *files], check=True)
    if fault == "rope":  # the default, in place of 100,000
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"rope_theta": 10_000}))
    if fault == "decode":
        [package] = Path(python).parents[1].glob(f"lib/*/site-packages/{engine}")
        subprocess.run(["cp", "--archive", "--symbolic-link", package, folder], check=True)
        llama = folder / engine / LLAMA[engine]
        llama.unlink()  # or the change would reach the installed file
        llama.write_text((package / LLAMA[engine]).read_text() + IN_DECODE[engine])
    return model


@contextmanager
def serving(engine, python, checkpoint, folder, fault=None, flags=()):
    model = plant(fault, engine, python, checkpoint, folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    argv = [python, *FLAGS[engine].split(), model, "--served-model-name=m", "--dtype=bfloat16", *flags]
    environ = os.environ | {"PYTHONPATH": str(folder), "VLLM_CPU_KVCACHE_SPACE": "2"}
    environ |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    environ |= {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(
            [*argv, "--host=127.0.0.1", f"--port={port}"],
            env=environ,
            cwd=folder,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        target = Target(f"http://127.0.0.1:{port}", "m")
        while not is_up(target):
            assert server.poll() is None, (folder / "server.log").read_text()[-3000:]
            time.sleep(1)
        yield target
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def is_up(target):
    with suppress(httpx.HTTPError), target.client(30) as client:
        return client.get("/health").is_success
    return False
