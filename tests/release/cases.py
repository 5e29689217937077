"""The command lines whose plans are pinned in tests/data/release/plans, and the script that records them.

A change to those files makes users' finished sweeps run again, so it needs an entry in CHANGELOG.md. To add a
case, list it here and run `python -m tests.release.cases CASE`.
"""

import json
import shlex
import sys
from collections import Counter
from contextlib import chdir
from itertools import groupby
from pathlib import Path

from sweep.plan.diff import json_lines
from sweep.plan.plan import make_plan

DATA = Path(__file__).resolve().parents[1] / "data/release"
INPUTS = DATA / "inputs"
PLANS = DATA / "plans"

_MTP = "+exp=minimax_m3_mtp hardware=b200 +only.tp=8 +only.ep=1 concurrency=[4,64]"
_ENDPOINT = "+exp=endpoint url=http://127.0.0.1:8000"
# The release's quickstart was longer, and ran in bf16 on a CPU.
_QUICKSTART = "+exp=quickstart osl=32 workload=fixed"
CASES = {
    "minimax_m3": "+exp=minimax_m3",
    "minimax_m3_mtp": "+exp=minimax_m3_mtp",
    "minimax_m3_marlin": "+exp=minimax_m3_marlin",
    "minimax_m3_prefill_graph": "+exp=minimax_m3_prefill_graph",
    "quickstart_on_a_gpu": f"{_QUICKSTART} hardware=h100 engine=[vllm,sglang]"
    " +recipe.release.when.engine=vllm +recipe.release.requirements=vllm==0.35.0",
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
    "engines_own_client": "+exp=own loadgen=vllm runtime=venv server.requirements=vllm==0.35.0",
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
    # The cases above have had the same ids since commit 4a75c11, apart from `sharegpt`.
    "minimax_m3_agentic": "+exp=minimax_m3_agentic",
    "minimax_m3_agentic_on_a_file": "+exp=minimax_m3_agentic hardware=b300 load.file=sessions.jsonl",
    "minimax_m3_disagg": "+exp=minimax_m3_disagg",
    "quickstart": "+exp=quickstart hardware=[cpu,h100] engine=[sglang,vllm]",
    "quickstart_on_a_cpu": f"{_QUICKSTART} hardware=cpu +server.args.dtype=null",
    "steady": "+exp=own load.measure=steady load.tolerance=0.05 +limits.p99_ttft_ms=500",
    "steady_search": "+exp=own search=true +limits.median_tpot_ms=25 concurrency=1..64",
    "timed_open_loop": "+exp=own request_rate=4 load.duration_s=30",
    "sessions": "+exp=own workload=sessions load.file=sessions.jsonl load.speed=2",
    "conversations": "+exp=own workload=sessions load.file=sharegpt.json load.pace=closed",
    "images": "+exp=own workload=images",
    "request_fields": "+exp=own +load.body.temperature=0.5 +load.headers.X-Tenant=a load.sample_s=2",
    "axes": "+exp=own +axes.args.max-num-seqs=[8,16] +axes.env.MODE=[a,b]",
    "profile": "+exp=own concurrency=2 profile.seconds=1",
    "deployments": "+exp=tuned tune.boots=null cluster=local engine=[vllm,sglang]",
    "tuning": "+exp=tuned",
}

# The pinned columns, each with the value that it has unless a file says otherwise. New columns are allowed.
# fmt: off
USUAL = dict.fromkeys((
    "server_id", "recipe_id", "model", "precision", "hardware", "engine", "tp", "gpus", "prefill_gpus",
    "decode_gpus", "image", "source", "fixed_acceptance_length", "env", "argv", "router", "router_env",
    "router_argv", "point_id", "check_id", "cell_id", "series_id", "recipe_family_id", "grid_row", "workload",
    "isl", "osl", "concurrency", "request_rate", "num_requests", "warmup_requests", "load", "vouches_for",
    "eval", "kind", "protocol", "floor",
)) | {
    "repeat": 0, "ep": 1, "pp": 1, "dp": 1, "dp_attention": False, "nodes": 1, "replicas": 1,
    "workers": "the server", "axes": {}, "files": {}, "requirements": [], "speculative": False,
    "simulated": False, "arm": "baseline", "arms": ["baseline"], "measure": "count", "chat_template": False,
    "loadgen": "builtin", "search": False, "profiled": False, "evals": [], "settings": {},
    "also_vouches_for": [], "spread_workers": None,
}
NOT_COLUMNS_OF = {
    "point": {"check_id", "vouches_for", "also_vouches_for", "eval", "kind", "protocol", "floor"},
    "eval": {
        "point_id", "series_id", "recipe_family_id", "grid_row", "workload", "isl", "osl", "request_rate",
        "num_requests", "warmup_requests", "measure", "chat_template", "loadgen", "load", "search",
        "profiled", "evals", "settings",
    },
}
# fmt: on
WORKER_COLUMNS = ("gpus", "nodes", "tp", "ep", "pp", "dp", "dp_attention", "image", "env", "argv")


def planned(case):
    """The lines of `plan --json`, and the columns of the plan's evals."""
    with chdir(INPUTS):
        plan = make_plan(shlex.split(CASES[case]), Path("conf"))
    return {
        "point": [json.loads(line) for line in json_lines(plan)],
        "eval": [evaluation.columns() for evaluation in plan.evals],
    }


def listing(case):
    """A plan as text. A line's values also hold for all the lines that are indented under it."""
    lines = [f"# {CASES[case]}"]
    for noun, rows in planned(case).items():
        if rows:
            levels = [("server", "server_id"), ("series", "series_id")][: 2 if noun == "point" else 1]
            abridged = [_abridged(row, noun) for row in rows]
            lines += ["", *_tree(f"{noun}s ({len(rows)})", abridged, levels, noun)]
    return "".join(f"{line.rstrip()}\n" for line in _without_repeats(lines))


def _without_repeats(lines):
    """A long value that comes again gets a number, which then stands for it."""
    parts = [line.partition(": ") for line in lines]
    counts, numbers = Counter(value for _, _, value in parts), {}
    for name, colon, value in parts:
        if value in numbers:
            yield f"{name}: as [{numbers[value]}]"
        elif len(value) > 80 and counts[value] > 1:
            numbers[value] = len(numbers) + 1
            yield f"{name} [{numbers[value]}]: {value}"
        else:
            yield name + colon + value


def _abridged(row, noun):
    """The unusual values of a row. `$NAME` in its load stands for that key with the value of that column."""
    row = {name: row[name] for name in USUAL if name not in NOT_COLUMNS_OF[noun]}
    if row["workers"] == [{"role": "aggregated"} | {name: row[name] for name in WORKER_COLUMNS}]:
        row["workers"] = USUAL["workers"]
    for name in ("num_requests", "concurrency", "warmup_requests") if "load" in row else ():
        for end in ",}":
            row["load"] = row["load"].replace(f'"{name}": {row[name]}{end}', f"${name}{end}")
    return {name: value for name, value in row.items() if value != USUAL[name]}


def _tree(title, rows, levels, noun):
    shared = dict(item for item in rows[0].items() if all(item in row.items() for row in rows))
    rest = [{name: value for name, value in row.items() if name not in shared} for row in rows]
    if levels:
        (label, key), *deeper = levels
        groups = [list(group) for _, group in groupby(rest, lambda row: row.get(key))]
        below = [line for group in groups for line in _tree(label, group, deeper, noun)]
    else:
        below = [line for row in rest if row for line in _lines(noun, row)]
    if not shared and title in ("server", "series"):
        return below
    return [*_lines(title, shared), *(f"  {line}" for line in below)]


def _lines(title, values):
    """Short values share the first line. Each command, environment and load has a line of its own."""
    first, details = [title], []
    for name, value in values.items():
        if name.endswith("argv"):
            details.append(f"{name}: {shlex.join(value)}")
        elif name.endswith("env") and value is not None:
            details.append(f"{name}: {shlex.join(f'{k}={v}' for k, v in sorted(value.items()))}")
        elif name in ("load", "settings"):
            details.append(f"{name}: {value if name == 'load' else json.dumps(value, sort_keys=True)}")
        elif name == "workers" and value:
            for worker, copies in groupby(value):
                unusual = {key: worker[key] for key in WORKER_COLUMNS if worker[key] != USUAL[key]}
                details += _lines(f"{worker['role']} workers ({len(list(copies))})", unusual)
        else:
            first.append(f"{name}={value if isinstance(value, str) else json.dumps(value, sort_keys=True)}")
    return [" ".join(first), *(f"  {line}" for line in details)]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        (PLANS / f"{name}.txt").write_text(listing(name))
