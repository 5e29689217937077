"""Measures the load generator beside vLLM's two, against a server whose timing is known.

    python -m tests.benchmarks.load_generator [--vllm-rs PATH] [--vllm PATH] [--only CASE]
    python -m tests.benchmarks.load_generator --baseline CHECKOUT

The second form compares this checkout with another, such as the last release, and not with vLLM's clients.
It needs two idle cores, cc and taskset. It exits 1 if a target is missed, or if vllm-rs is needed and absent.
"""

import argparse
import shutil
import sys
from functools import partial
from pathlib import Path
from statistics import median

from tests.benchmarks.metronome import TOKENIZER, Targets, metronome, tokenizer_folder
from tests.benchmarks.prompts import prompt_making

TTFT_MS, GAP_MS, OUTPUT_TOKENS, REQUESTS_A_STREAM = 50, 10, 256, 4
COLUMNS = {
    "ttft_error": "Error in mean TTFT, ms",
    "tpot_error": "Error in mean TPOT, %",
    "share": "Share of the ceiling",
    "cpu": "CPU a chunk, µs",
    "memory": "Peak memory, MB",
}


def clients(server, options, streams, input_tokens):
    requests = REQUESTS_A_STREAM * streams
    overrides = (
        f"prompt_format=ids concurrency={streams} isl={input_tokens} osl={OUTPUT_TOKENS} "
        f"num_requests={requests} warmup_requests={streams}"
    ).split()
    flags = (
        f"--dataset-name=random --max-concurrency={streams} --random-input-len={input_tokens} --ignore-eos "
        f"--random-output-len={OUTPUT_TOKENS} --num-prompts={requests} --num-warmups={streams} --disable-tqdm"
    ).split()
    found = {"sweep": partial(server.sweep, options.tokenizer, *overrides)}
    if options.baseline:
        return found | {"baseline": partial(found["sweep"], checkout=options.baseline)}
    peers = {
        "vllm-rs": (options.vllm_rs, ["--prompt-token-ids", "--no-steady-state"]),
        "vllm": (options.vllm, []),
    }
    for name, (program, own_flags) in peers.items():
        if shutil.which(program):
            found[name] = partial(server.bench_serve, program, options.tokenizer, *flags, *own_flags)
        else:
            print(f"{name} was not found, and is left out. Name it with --{name} PATH.")
    return found


def metrics_of(run, streams):
    """Errors are against what the server really did, so its own lateness is charged to no client."""
    reported, truth = run.reported, run.truth
    if reported["total_output_tokens"] != REQUESTS_A_STREAM * streams * OUTPUT_TOKENS:
        sys.exit(f"A client received only {reported['total_output_tokens']} tokens.")
    ceiling = streams * OUTPUT_TOKENS * 1000 / (TTFT_MS + (OUTPUT_TOKENS - 1) * GAP_MS)
    return {
        "ttft_error": abs(reported["mean_ttft_ms"] - truth["mean_ttft_ms"]),
        "tpot_error": abs(reported["mean_tpot_ms"] / truth["mean_tpot_ms"] - 1) * 100,
        "share": reported["output_throughput"] / ceiling,
        "cpu": run.cpu_s * 1e6 / truth["chunks"],
        "memory": run.peak_mb,
    }


def accuracy(options, targets, streams, input_tokens, judge_cpu):
    print(f"\n{streams} streams, {input_tokens:,} tokens in: median of {options.runs} (lowest to highest)\n")
    with metronome(TTFT_MS, GAP_MS) as server:
        commands = clients(server, options, streams, input_tokens)
        runs = {name: [] for name in commands}
        for _ in range(options.runs):  # in turn, so that a machine's slow spell falls on all alike
            for name, command in commands.items():
                runs[name].append(metrics_of(command(), streams))
    print("| Client |", " | ".join(COLUMNS.values()), "|\n" + "|---" * (len(COLUMNS) + 1) + "|")
    medians = {}
    for name, own in runs.items():
        values = {key: [run[key] for run in own] for key in COLUMNS}
        medians[name] = {key: median(column) for key, column in values.items()}
        cells = (
            f"{median(column):.4g} ({min(column):.4g} to {max(column):.4g})" for column in values.values()
        )
        print(f"| {name} |", " | ".join(cells), "|")
    print()
    if options.baseline:
        check_against_baseline(targets, medians["sweep"], medians["baseline"])
    else:
        check_against_vllm(targets, medians["sweep"], medians.get("vllm-rs"), judge_cpu)


def check_against_baseline(targets, ours, baseline):
    """The margins allow for noise between runs. The errors are near zero, so theirs are absolute."""
    limits = {
        "ttft_error": baseline["ttft_error"] + 1,
        "tpot_error": baseline["tpot_error"] + 0.05,
        "cpu": baseline["cpu"] * 1.05,
        "memory": baseline["memory"] * 1.05,
    }
    for key, limit in limits.items():
        both = f"{ours[key]:.4g} against the baseline's {baseline[key]:.4g}"
        targets.check(f"{COLUMNS[key]}: {both}; at most {limit:.4g}", ours[key] <= limit)
    ratio = ours["share"] / baseline["share"]
    targets.check(f"throughput is {ratio:.4f} of the baseline's; at least 0.995", ratio >= 0.995)


def check_against_vllm(targets, ours, peer, judge_cpu):
    targets.check(f"TPOT is {ours['tpot_error']:.3f}% out; at most 0.5%", ours["tpot_error"] <= 0.5)
    targets.check(f"throughput is {ours['share']:.4f} of the ceiling; at least 0.995", ours["share"] >= 0.995)
    for key, limit in {"ttft_error": 0.5, **({"cpu": 1} if judge_cpu else {})}.items():
        if peer:
            ratio = ours[key] / peer[key]
            targets.check(f"{COLUMNS[key]}: {ratio:.3f} of vllm-rs's; at most {limit}", ratio <= limit)
        else:
            targets.check(f"{COLUMNS[key]}: cannot be compared without vllm-rs", False)


def scale(options, targets):
    def run(requests, tokens_a_chunk):
        overrides = f"prompt_format=ids concurrency=512 isl=1024 osl=1024 num_requests={requests}"
        with metronome(TTFT_MS, 1, tokens_a_chunk) as server:
            done = server.sweep(options.tokenizer, *overrides.split(), "warmup_requests=0")
        if done.reported["total_output_tokens"] != requests * 1024:
            sys.exit(f"Only {done.reported['total_output_tokens']} tokens were received.")
        cost = f"{done.seconds:.1f} | {done.cpu_s:.1f} | {done.peak_mb:.0f}"
        print(f"| {requests:,} | {tokens_a_chunk} | {cost} |")
        return done

    print("\n1,024 tokens in and out, a chunk every 1 ms, one run each. To keep the tenfold run short,")
    print("it and the run that it is compared with get 16 tokens a chunk.\n")
    print("| Requests | Tokens a chunk | Seconds | CPU, s | Peak memory, MB |\n|---|---|---|---|---|")
    full, once, tenfold = run(5_120, 1), run(5_120, 16), run(51_200, 16)
    print()
    targets.check(f"5,120 requests take {full.peak_mb:.0f} MB; under 500", full.peak_mb < 500)
    for name in ("seconds", "cpu_s", "peak_mb"):
        growth = getattr(tenfold, name) / getattr(once, name)
        targets.check(f"ten times the requests take {growth:.1f} times the {name}; at most 10", growth <= 10)


CASES = {
    "streams": partial(accuracy, streams=512, input_tokens=1024, judge_cpu=True),
    "long": partial(accuracy, streams=256, input_tokens=8192, judge_cpu=False),
    "prompts": prompt_making,
    "scale": scale,
}


def checkout(name):
    """In a folder with no package of its own, the installed one would be compared with itself."""
    if not Path(name, "sweep/__main__.py").exists():
        raise argparse.ArgumentTypeError(f"{name} is not a checkout: it has no sweep/__main__.py.")
    return Path(name)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--vllm-rs", default="vllm-rs", metavar="PATH", help="in vLLM's wheel: vllm/vllm-rs")
    parser.add_argument("--vllm", default="vllm", metavar="PATH")
    parser.add_argument("--baseline", type=checkout, metavar="CHECKOUT")
    parser.add_argument("--tokenizer", default=TOKENIZER, type=tokenizer_folder, metavar="NAME_OR_DIR")
    parser.add_argument("--runs", default=3, type=int)
    parser.add_argument("--only", choices=CASES, action="append")
    options, targets = parser.parse_args(), Targets()
    for name in options.only or (("streams", "long") if options.baseline else CASES):
        CASES[name](options, targets)
    return int(targets.missed > 0)


if __name__ == "__main__":
    sys.exit(main())
