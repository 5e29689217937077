"""Measures the load generator beside the engines' own clients, against a server whose timing is known.

    python -m tests.benchmarks.load_generator [--vllm-rs PATH] [--sglang-rs PATH] [--vllm PATH] [--only CASE]
    python -m tests.benchmarks.load_generator --baseline CHECKOUT

The second form compares this checkout with another, such as the last release, and not with those clients.
It needs two idle cores, cc and taskset. It exits 1 if a target is missed, or if it lacks a Rust client.
"""

import argparse
import shutil
import sys
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tests.benchmarks.metronome import TOKENIZER, Targets, metronome, tokenizer_folder
from tests.benchmarks.prompts import prompt_making

TTFT_MS = 50
RUST_CLIENTS = ("vllm-rs", "sglang-rs")
COLUMNS = {
    "ttft_error": "Error in mean TTFT, ms",
    "tpot_error": "Error in mean TPOT, %",
    "share": "Share of the ceiling",
    "cpu": "CPU a chunk, µs",
    "memory": "Peak memory, MB",
}


class Case(NamedTuple):
    streams: int
    input_tokens: int
    limits: dict  # each is a multiple of the better Rust client's figure
    output_tokens: int = 256
    gap_ms: int = 10
    requests_a_stream: int = 4

    @property
    def requests(self):
        return self.streams * self.requests_a_stream


def clients(server, options, case):
    overrides = (
        f"prompt_format=ids concurrency={case.streams} isl={case.input_tokens} osl={case.output_tokens} "
        f"num_requests={case.requests} warmup_requests={case.streams}"
    ).split()
    found = {"sweep": partial(server.sweep, options.tokenizer, *overrides)}
    if options.baseline:
        return found | {"baseline": partial(found["sweep"], checkout=options.baseline)}
    shared = (
        f"--max-concurrency={case.streams} --num-prompts={case.requests} --disable-tqdm "
        f"--random-input-len={case.input_tokens} --random-output-len={case.output_tokens}"
    )
    vllm = f"{shared} --dataset-name=random --ignore-eos --num-warmups={case.streams}"
    sglang = (
        f"{shared} --dataset-name=random-ids --random-range-ratio=1 --warmup-requests={case.streams} "
        "--backend=sglang-oai --tokenize-prompt --disable-retokenize"
    )
    peers = {
        "vllm-rs": (server.bench_serve, options.vllm_rs, f"{vllm} --prompt-token-ids --no-steady-state"),
        "sglang-rs": (server.sglang_rust, options.sglang_rs, sglang),
        "vllm": (server.bench_serve, options.vllm, vllm),
    }
    for name, (run, program, flags) in peers.items():
        if program:
            found[name] = partial(run, program, options.tokenizer, *flags.split())
        else:
            print(f"{name} is left out. Name it with --{name} PATH.")
    return found


def metrics_of(run, case):
    """Errors are against what the server really did, so its own lateness is charged to no client."""
    reported, truth = run.reported, run.truth
    if reported["total_output_tokens"] != case.requests * case.output_tokens:
        sys.exit(f"A client received only {reported['total_output_tokens']} tokens.")
    ceiling = case.streams * case.output_tokens * 1000 / (TTFT_MS + (case.output_tokens - 1) * case.gap_ms)
    return {
        "ttft_error": abs(reported["mean_ttft_ms"] - truth["mean_ttft_ms"]),
        "tpot_error": abs(reported["mean_tpot_ms"] / truth["mean_tpot_ms"] - 1) * 100,
        "share": reported["output_throughput"] / ceiling,
        "cpu": run.cpu_s * 1e6 / truth["chunks"],
        "memory": run.peak_mb,
    }


def accuracy(case, options, targets):
    title = f"{case.streams:,} streams, {case.input_tokens:,} tokens in"
    print(f"\n{title}: median of {options.runs} (lowest to highest)\n")
    with metronome(TTFT_MS, case.gap_ms) as server:
        commands = clients(server, options, case)
        runs = {name: [] for name in commands}
        for _ in range(options.runs):  # in turn, so that a machine's slow spell falls on all alike
            for name, command in commands.items():
                runs[name].append(metrics_of(command(), case))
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
        check_against_rust(targets, medians, case.limits)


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


def check_against_rust(targets, medians, limits):
    ours = medians["sweep"]
    targets.check(f"TPOT is {ours['tpot_error']:.3f}% out; at most 0.5%", ours["tpot_error"] <= 0.5)
    targets.check(f"throughput is {ours['share']:.4f} of the ceiling; at least 0.995", ours["share"] >= 0.995)
    if missing := [name for name in RUST_CLIENTS if name not in medians]:
        targets.check(f"the other targets cannot be checked without {' and '.join(missing)}", False)
        return
    for key, limit in limits.items():
        best, name = min((medians[name][key], name) for name in RUST_CLIENTS)
        ratio = ours[key] / best
        targets.check(f"{COLUMNS[key]}: {ratio:.3f} of {name}'s; at most {limit}", ratio <= limit)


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


LIMITS = {"ttft_error": 0.1, "cpu": 1}
CASES = {
    "streams": partial(accuracy, Case(512, 1024, LIMITS | {"cpu": 1.1})),
    "wide": partial(accuracy, Case(4096, 1024, LIMITS, output_tokens=64, gap_ms=100, requests_a_stream=3)),
    "long": partial(accuracy, Case(256, 8192, {"ttft_error": 0.5})),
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
    peer = partial(parser.add_argument, metavar="PATH")
    peer("--vllm-rs", default=shutil.which("vllm-rs"), help="in vLLM's wheel: vllm/vllm-rs")
    peer("--sglang-rs", help="in SGLang's wheel: sglang/srt/rust_extensions/_bench*.so")
    peer("--vllm", default=shutil.which("vllm"))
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
