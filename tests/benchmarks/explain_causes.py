"""Plants three causes in an engine on a GPU, and checks that `explain` puts each one first.

python -m tests.benchmarks.explain_causes ENGINE FOLDER CHECKPOINT [overrides]

ENGINE is vllm or sglang, as installed on this host. CHECKPOINT needs an 8B model's shape, but no weights.
It takes four boots, and the same command resumes. Traces that are small enough to keep go in FOLDER/trimmed.
If the host lacks the program `vllm`, add '+server.command=[python3,-m,vllm.entrypoints.cli.main,serve]'.
"""

import gzip
import json
import math
import os
import subprocess
import sys
from itertools import groupby, pairwise
from pathlib import Path
from statistics import fmean

from sweep.analysis.rows import succeeded
from sweep.profiles.classes import IDLE, IDLE_IN_MODEL, IDLE_OUTSIDE_MODEL, rules_with
from sweep.profiles.profile import changes_between, read_profile, traces_in
from sweep.profiles.steps import Phase, marked_steps, steps_of
from sweep.profiles.trace import events_in, read_trace
from sweep.store.results import Results

MAX_ERROR, MAX_UNCLASSED = 0.03, 0.05
DECODES_KEPT = 40  # the CPU's lead varies by up to a step, which must stay within MAX_ERROR of them all
CAUSES = {"attention": "attention", "no_graphs": IDLE, "sleep": IDLE}  # by arm
WAITS = {"no_graphs": IDLE_IN_MODEL, "sleep": IDLE_OUTSIDE_MODEL}
SERVERS = {
    "vllm": {
        "max-model-len": 4096,
        "max-num-seqs": 16,  # there are few graphs to capture
        "gpu-memory-utilization": 0.5,
        "no-enable-prefix-caching": True,
    },
    "sglang": {
        "context-length": 4096,
        "max-running-requests": 16,
        "mem-fraction-static": 0.5,
        "attention-backend": "triton",  # these three need no CUDA toolkit
        "sampling-backend": "pytorch",
        "grammar-backend": "none",
        "disable-prefill-cuda-graph": True,
        "disable-radix-cache": True,
    },
}
ARMS = {
    "vllm": {"attention": {"attention-backend": "TRITON_ATTN"}, "no_graphs": {"enforce-eager": True}},
    "sglang": {
        "attention": {"triton-attention-num-kv-splits": 1},
        "no_graphs": {"disable-decode-cuda-graph": True},
    },
}
# Python imports this as it starts. The sleep is longer than a step, or overlapped scheduling would hide it.
SITECUSTOMIZE = """
import sys, time
from importlib.machinery import SourceFileLoader

METHODS = {"vllm.v1.core.sched.scheduler": "schedule", "sglang.srt.managers.scheduler": "run_batch"}

def exec_module(loader, module, original=SourceFileLoader.exec_module):
    original(loader, module)
    if name := METHODS.get(module.__name__):
        def slowly(*args, method=getattr(module.Scheduler, name), **kwargs):
            time.sleep(0.02)
            return method(*args, **kwargs)
        setattr(module.Scheduler, name, slowly)

SourceFileLoader.exec_module = exec_module
"""


def write_experiment(engine, folder, checkpoint):
    """Returns the arguments that run it. The window holds a round of prefills and their decode steps."""
    sleepy = folder.absolute() / "sleepy"
    path = os.pathsep.join(filter(None, [str(sleepy), os.environ.get("PYTHONPATH")]))
    experiment = {
        "model": "dummy",
        "hardware": "auto",
        "engine": engine,
        "runtime": "host",
        "workload": "brief",
        "prompt_format": "ids",
        "server": {"args": {"load-format": "dummy", **SERVERS[engine]}},
        "grid": {"long": {"isl": 3400, "osl": 100, "concurrency": 8}},
        "arms": {"baseline": {}}
        | {arm: {"args": args} for arm, args in ARMS[engine].items()}
        | {"sleep": {"env": {"PYTHONPATH": path}}},
    }
    files = {
        sleepy / "sitecustomize.py": SITECUSTOMIZE,
        folder / "conf/exp/causes.yaml": json.dumps(experiment),
        folder / "conf/model/dummy.yaml": json.dumps({"checkpoint": checkpoint, "precision": "bf16"}),
    }
    for file, text in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    # Without a warm-up, Triton could still be compiling for the prefills when the window opens.
    load = ["num_requests=40", "warmup_requests=8", "profile.after_s=2.5", "profile.seconds=2"]
    config = ["--config-dir", str(folder / "conf"), "+exp=causes"]
    return [*config, *load, f"results_dir={folder / 'run'}"]


def runs_of(steps):
    """Divides pairs of a value and its batch into runs of decode steps, and runs of other steps."""
    runs = groupby(steps, lambda step: step[1].phase is Phase.DECODE)
    return [(is_decode, [value for value, _ in run]) for is_decode, run in runs]


def parts_and_whole(folder):
    """The sum of a decode step's parts, and its time on the CPU's timeline, which `explain` does not use.

    The CPU runs up to two steps ahead, so the two timelines agree only from the third step after a prefill.
    """
    trace = read_trace(traces_in(folder)[0])
    steps = steps_of(trace, rules_with())
    on_gpu = runs_of(zip(steps.ms.sum(axis=1), steps.batches, strict=True))
    on_cpu = runs_of(marked_steps(trace.annotations))
    parts = [ms for is_decode, run in on_gpu if is_decode for ms in run[2:]]
    gaps = [b.start - a.start for is_decode, run in on_cpu if is_decode for a, b in pairwise(run[2:])]
    return (fmean(parts), fmean(gaps) / 1000) if parts and gaps else (math.nan, math.nan)


def checks(baseline, rival, arm):
    """Each finding, and whether it is as it should be."""
    profiles = [read_profile(folder, rules_with()) for folder in (baseline, rival)]
    changes = [change for change in changes_between(*profiles) if change.phase is Phase.DECODE]
    if not changes:
        return {" ".join(["No like decode steps.", *profiles[0].problems, *profiles[1].problems]): False}
    [change] = changes
    first, ms = next(iter(change.causes.items()))
    found = {
        f"The first cause is {first}, with {ms:+.2f} of {change.ms:+.2f} ms.": first == CAUSES[arm]
        and change.is_clear
    }
    if wait := WAITS.get(arm):
        found[f"{change.of(wait):+.2f} ms of it is {wait.job}."] = change.of(wait) > ms / 2
    for side, folder, step in (("baseline", baseline, change.before), ("arm", rival, change.after)):
        parts, whole = parts_and_whole(folder)
        found[f"The {side}'s parts add up to {parts:.2f} of {whole:.2f} ms."] = (
            abs(parts / whole - 1) <= MAX_ERROR
        )
        found[f"{step.unclassed_share:.1%} of the {side}'s kernel time has no class."] = (
            step.unclassed_share <= MAX_UNCLASSED
        )
    return found


def trim(folder, out):
    """Keeps the end of the longest run of decode steps on the first rank, and the prefills that follow it.

    Of those steps it keeps the annotations, the kernels and their launches.
    """
    path = traces_in(folder)[0]
    runs = runs_of(marked_steps(read_trace(path).annotations))
    place = max(range(len(runs)), key=lambda n: (runs[n][0], n + 2 < len(runs), len(runs[n][1])))
    decodes, prefills, rest = [*(run for _, run in runs[place:]), [], []][:3]
    steps = [*decodes[-DECODES_KEPT:], *prefills, *rest[:2]]
    events = [event for event in events_in(path) if event.cat not in ("python_function", "cpu_op", "ac2g")]
    on_cpu = [each for each in events if steps[0].start <= each.ts < steps[-1].start]
    launches = {each.args.correlation: each for each in on_cpu if each.cat in ("cuda_runtime", "cuda_driver")}
    work = [
        e
        for e in events
        if e.cat in ("kernel", "gpu_memcpy", "gpu_memset") and e.args.correlation in launches
    ]
    kept = [each for each in on_cpu if each.cat == "user_annotation"]
    kept += [*(launches[number] for number in sorted({each.args.correlation for each in work})), *work]
    records = [
        {
            "ph": "X",
            "cat": each.cat,
            "name": each.text,
            "ts": round(each.ts - steps[0].start, 3),
            "dur": each.dur,
        }
        | {"pid": 0, "tid": each.cat, "args": {"correlation": each.args.correlation if each.args else -1}}
        for each in kept
    ]
    out.mkdir(parents=True, exist_ok=True)
    (out / "rank0.trace.json.gz").write_bytes(gzip.compress(json.dumps({"traceEvents": records}).encode()))
    return out


def main(engine, folder, checkpoint, *overrides):
    folder = Path(folder)
    subprocess.run([sys.executable, "-m", "sweep", *write_experiment(engine, folder, checkpoint), *overrides])
    rows = succeeded(Results.open(folder / "run").profiled)
    whole = {row["arm"]: folder / "run/profiles" / row["row_id"] for row in rows}
    trimmed = {
        arm: trim(traces, folder / "trimmed" / arm)
        for arm, traces in whole.items()
        if read_profile(traces, rules_with()).ranks
    }
    passed = True
    for arm in CAUSES:
        for title, traces in ((arm, whole), (f"{arm}, trimmed", trimmed)):
            is_recorded = {"baseline", arm} <= set(traces)
            found = (
                checks(traces["baseline"], traces[arm], arm)
                if is_recorded
                else {"It was not recorded.": False}
            )
            print(
                f"{title}:",
                *(f"  {'ok' if ok else 'FAILED'}: {text}" for text, ok in found.items()),
                sep="\n",
            )
            passed &= all(found.values())
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
