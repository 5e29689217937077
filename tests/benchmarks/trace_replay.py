"""Replays a Mooncake trace at ten times its speed, and checks that its requests leave whole and on time.

    python -m tests.benchmarks.trace_replay TRACE.jsonl

Needs two idle cores, cc and taskset. Exits 1 if a target is missed.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from tests.benchmarks.metronome import TOKENIZER, Targets, metronome, tokenizer_folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--tokenizer", default=TOKENIZER, type=tokenizer_folder, metavar="NAME_OR_DIR")
    options, targets = parser.parse_args(), Targets()
    lines = [json.loads(line) for line in options.trace.read_text("utf-8-sig").splitlines() if line.strip()]
    with metronome(50, 10) as server:
        run = server.sweep(
            options.tokenizer, "workload=trace", f"load.file={options.trace.absolute()}", "load.speed=10"
        )
        delays = pq.read_table(run.reported["results_dir"] / "requests")["send_delay_ms"].to_numpy()
    in_the_trace = {
        "completed": len(lines),
        "total_input_tokens": sum(line["input_length"] for line in lines),
        "total_output_tokens": sum(line["output_length"] for line in lines),
    }
    for name, wanted in in_the_trace.items():
        targets.check(
            f"{name} is {run.reported[name]:,}; the trace has {wanted:,}", run.reported[name] == wanted
        )
    on_time, (middle, p99) = np.mean(delays <= 10), np.percentile(delays, [50, 99])
    targets.check(
        f"{on_time:.1%} left within 10 ms (median {middle:.2f} ms, p99 {p99:.2f} ms); at least 99%",
        on_time >= 0.99,
    )
    return int(targets.missed > 0)


if __name__ == "__main__":
    sys.exit(main())
