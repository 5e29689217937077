"""The command lines whose plans are pinned, and the script that records them.

To add a case, list it here and run this file with the Python of a checkout of the release (commit 4a75c11):

    RELEASE/.venv/bin/python tests/release/cases.py

Never record with a later commit: the point of the file is that it holds what users already have.
"""

import json
import lzma
import shlex
from contextlib import chdir
from pathlib import Path

from sweep.plan.diff import json_lines
from sweep.plan.plan import make_plan

DATA = Path(__file__).resolve().parents[1] / "data/release"
INPUTS = DATA / "inputs"
PLANS = DATA / "plans.json.xz"

_MTP = "+exp=minimax_m3_mtp hardware=b200 +only.tp=8 +only.ep=1 concurrency=[4,64]"
_ENDPOINT = "+exp=endpoint url=http://127.0.0.1:8000"
# The release's quickstart was longer, and ran in bf16 on a CPU.
_QUICKSTART = "+exp=quickstart osl=32 workload=fixed"
CASES = {
    "minimax_m3": "+exp=minimax_m3",
    "minimax_m3_mtp": "+exp=minimax_m3_mtp",
    "minimax_m3_marlin": "+exp=minimax_m3_marlin",
    "minimax_m3_prefill_graph": "+exp=minimax_m3_prefill_graph",
    "quickstart_on_a_cpu": f"{_QUICKSTART} hardware=cpu +server.args.dtype=null",
    "quickstart_on_a_gpu": f"{_QUICKSTART} hardware=h100 engine=[vllm,sglang]",
    "endpoint": _ENDPOINT,
    "labelled_endpoint": f"{_ENDPOINT}/v1 model=served tokenizer=example/Own-8B gpus=8 hardware=h200"
    " api_key=made-up-key eval=eos",
    "rehearsed_endpoint": f"{_ENDPOINT} cluster=rehearsal",
    "prompts": "+exp=own workload=prompts load.file=prompts.jsonl",
    "messages": "+exp=own workload=prompts load.file=messages.jsonl num_requests=3",
    "sharegpt": f"{_ENDPOINT} workload=prompts load.file=sharegpt.json load.chat_template=true",
    "trace": "+exp=own workload=trace load.file=trace.jsonl load.speed=2",
    "trace_in_a_closed_loop": "+exp=own workload=trace load.file=trace.jsonl load.pace=closed concurrency=2",
    "workloads": "+exp=own workload=[inferencex,sglang,shared_prefix]",
    "open_loop": "+exp=own request_rate=[0.5,4] load.arrival=even +load.goodput.ttft_ms=200 load.seed=7",
    "capped_open_loop": "+exp=own request_rate=4 concurrency=8 load.api=chat load.ignore_eos=false",
    "token_ids": "+exp=own prompt_format=ids load.client_processes=2 load.max_failed_fraction=0.01",
    "engines_own_client": "+exp=own loadgen=vllm runtime=venv",
    "arms": "+exp=own +arms.eager.args.enforce-eager=true +arms.other.engine=sglang"
    " +arms.larger.checkpoint=example/Own-70B +arms.baseline={} repeats=2",
    "search": "+exp=own search=true limits.p99_ttft_ms=2000 limits.median_tpot_ms=25 concurrency=1..64 "
    "load.measure=count",
    "evals": "+exp=own eval=[gsm8k_inferencex,gsm8k_sglang,canary,eos,image] eval.gsm8k_sglang.data=gsm8k"
    " eval.gsm8k_sglang.questions=1",
    "secrets": "+exp=own +server.env.HF_TOKEN=made-up-token +server.args.api-key=made-up-key"
    " +server.env.PROXY=http://name:made-up@proxy.example"
    """ '+server.args.model-loader-extra-config={"access_key":"made-up","threads":4}'""",
    "several_nodes": "+exp=own engine=[vllm,sglang] grid.small.tp=8 +grid.wide.tp=8 +grid.wide.ep=8"
    " +grid.wide.dp_attention=true +grid.wide.concurrency=64",
    "odd_flags": "+exp=odd_flags '+server.args.lora-modules[]=a=/a,b=/b'",
    "json_flag_edited": f"{_MTP} +server.args.speculative-config.num_speculative_tokens=5",
    "acceptance_length": f"{_MTP} server.acceptance_length=2.83 engine=[vllm,sglang]",
    "own_command": "+exp=own 'server.command=env MODE=x python3 -m own.server --verbose --model'",
    "local_weights": f"{_MTP} +weights.MiniMaxAI/MiniMax-M3-MXFP8=/models/m3"
    " +weights.Inferact/MiniMax-M3-EAGLE3=/models/eagle",
    "container": "+exp=own runtime=podman server.image=example/vllm:1 server.mounts=/data:/in:ro"
    " server.source=/src/vllm",
    "rehearsal": f"{_MTP} cluster=rehearsal",
}


def planned(case):
    """The lines of `plan --json`, and the columns of the plan's evals."""
    with chdir(INPUTS):
        plan = make_plan(shlex.split(CASES[case]), Path("conf"))
    return {
        "points": [json.loads(line) for line in json_lines(plan)],
        "evals": [check.columns() for check in plan.checks],
    }


if __name__ == "__main__":
    PLANS.write_bytes(lzma.compress(json.dumps({case: planned(case) for case in CASES}).encode()))
