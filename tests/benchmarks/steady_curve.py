"""Measures one curve on a running server as steady points, and then by InferenceX's protocol.

python -m tests.benchmarks.steady_curve FOLDER url=URL tokenizer=DIR isl=1024 osl=256 concurrency=1..256

A point's time runs from the end of the point before it, so it includes the warm-up and the drain.
"""

import subprocess
import sys
from itertools import pairwise
from pathlib import Path

from sweep.store.results import Results

MAX_DIFFERENCE, MAX_TIME = 0.03, 0.4


def measure(folder, way, overrides):
    """Returns each point's row and seconds. A folder that already has the rows is only read."""
    settings = ["+exp=endpoint", "workload=inferencex", f"load.measure={way}", f"results_dir={folder / way}"]
    subprocess.run([sys.executable, "-m", "sweep", *settings, *overrides], check=True)
    rows = sorted(Results.open(folder / way).points, key=lambda row: row["started_at"])
    times = [rows[0]["started_at"], *(row["finished_at"] for row in rows)]
    seconds = [(end - start).total_seconds() for start, end in pairwise(times)]
    return {row["concurrency"]: row | {"seconds": took} for row, took in zip(rows, seconds, strict=True)}


if __name__ == "__main__":
    steady, counted = (measure(Path(sys.argv[1]), way, sys.argv[2:]) for way in ("steady", "count"))
    print("Users | steady tok/s | long run's steady tok/s | difference | seconds | long run's | p99 TTFTs")
    differences = []
    for users, row in sorted(steady.items()):
        long = counted[users]
        differences.append(row["output_throughput"] / long["steady_output_throughput"] - 1)
        print(
            f"| {users} | {row['output_throughput']:,.1f} ± {row['throughput_error']:.1%} "
            f"| {long['steady_output_throughput']:,.1f} | {differences[-1]:+.1%} "
            f"| {row['seconds']:.1f} | {long['seconds']:.1f} "
            f"| {row['p99_ttft_ms']:,.0f} | {long['steady_p99_ttft_ms']:,.0f} | {long['p99_ttft_ms']:,.0f} |"
        )
    ours, theirs = (sum(row["seconds"] for row in rows.values()) for rows in (steady, counted))
    print(f"Steady points took {ours:.0f} s of {theirs:.0f} s, which is {ours / theirs:.1%}.")
    sys.exit(max(map(abs, differences)) > MAX_DIFFERENCE or ours / theirs > MAX_TIME)
