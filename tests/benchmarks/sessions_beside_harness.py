"""Plays the same traces with this load generator and with agentx-harness, against one known clock.

    python -m tests.benchmarks.sessions_beside_harness TRACES_DIR --agentx PATH

All sessions start together and are played once. Their recorded times are divided by --speed.
Needs two idle cores and taskset. Exits 1 if a target is missed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.metronome import TOKENIZER, Targets, tokenizer_folder
from tests.benchmarks.session_server import session_server

FIRST_TOKEN_S, TOKEN_S = 0.3, 0.0005
TIMES = ("t", "api_time", "think_time", "ttft")


def hastened(entry, speed):
    changed = {key: entry[key] / speed for key in TIMES if entry.get(key)}
    changed |= {"duration_ms": int(entry["duration_ms"] / speed)} if entry.get("duration_ms") else {}
    inner = [hastened(each, speed) for each in entry.get("requests", ())]
    return entry | changed | ({"requests": inner} if inner else {})


def headline(seconds_and_tokens):
    return 1 / np.percentile([seconds / tokens for seconds, tokens in seconds_and_tokens], 90)


def describe(name, served, reported):
    """Returns what the server saw: its calls, input tokens and output tokens, and its own headline."""
    counts = len(served), sum(one["in"] for one in served), sum(one["out"] for one in served)
    true = headline((one["end"] - one["start"], one["out"]) for one in served)
    seconds = max(one["end"] for one in served) - min(one["start"] for one in served)
    cells = [name, *(f"{count:,}" for count in counts), f"{seconds:.1f}", f"{reported:.1f}", f"{true:.1f}"]
    print(f"| {' | '.join(cells)} |", flush=True)
    return *counts, true


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("traces", type=Path)
    parser.add_argument("--agentx", required=True, metavar="PATH")
    parser.add_argument("--speed", type=float, default=1000)
    parser.add_argument("--tokenizer", default=TOKENIZER, type=tokenizer_folder, metavar="NAME_OR_DIR")
    options, targets = parser.parse_args(), Targets()
    files, tokenizer = sorted(options.traces.glob("*.json")), options.tokenizer
    print("| Client | Calls | Input tokens | Output tokens | Seconds | Headline | By the server's clock |")
    with tempfile.TemporaryDirectory() as traces, session_server(FIRST_TOKEN_S, TOKEN_S, tokenizer) as server:
        for file in files:
            Path(traces, file.name).write_text(
                json.dumps(hastened(json.loads(file.read_bytes()), options.speed))
            )
        once = (f"--concurrency={len(files)}", f"--num-conversations={len(files)}")
        at_the_start = ("--trajectory-start-min-ratio=0", "--trajectory-start-max-ratio=0")
        theirs = server.harness(options.agentx, tokenizer, traces, *once, *at_the_start)
        their_headline = headline(
            (metrics["request_latency"]["value"] / 1000, metrics["output_sequence_length"]["value"])
            for metrics in (record["metrics"] for record in theirs.reported["records"])
        )
        their_calls, their_input, their_output, their_true = describe("agentx", theirs.truth, their_headline)
        load = ("workload=sessions", f"load.file={traces}", f"concurrency={len(files)}", "warmup_requests=0")
        ours = server.sweep(tokenizer, *load)
        our_headline = ours.reported["p90_e2e_throughput_per_user"]
        calls, inputs, outputs, true = describe(
            "sweep", ours.truth[1:], our_headline
        )  # without the test request
    targets.check("the calls and output tokens are equal", (calls, outputs) == (their_calls, their_output))
    # The harness decodes tokens to text, which does not always encode to as many tokens again.
    targets.check(
        f"the input tokens differ by {their_input / inputs - 1:+.2%}", abs(their_input / inputs - 1) < 0.01
    )
    gap, gap_at_the_server = their_headline / our_headline - 1, their_true / true - 1
    targets.check(
        f"the headline differs by {gap:+.1%}, or by {gap_at_the_server:+.1%} without either client's delay",
        abs(gap) <= 0.03 or max(abs(gap_at_the_server), abs(our_headline / true - 1)) <= 0.03,
    )
    return int(targets.missed > 0)


if __name__ == "__main__":
    sys.exit(main())
