"""The built-in load generator beside an engine's own, in turns on one running server.

python -m tests.benchmarks.engine_client sglang url=http://127.0.0.1:30000 isl=64 osl=32 concurrency=[1,4]
"""

import argparse
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from sweep.store.results import Results

METRICS = ("output_throughput", "median_tpot_ms")


def measure(loadgen, seed, overrides):
    with tempfile.TemporaryDirectory() as folder:
        own = [f"loadgen={loadgen}", f"load.seed={seed}", f"results_dir={folder}"]
        command = [sys.executable, "-m", "sweep", "+exp=endpoint", *overrides, *own]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return Results.open(Path(folder)).points


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("overrides", nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--within", type=float, default=0.05)
    arguments = parser.parse_intermixed_args()
    rows = defaultdict(lambda: defaultdict(list))
    for seed in range(arguments.rounds):
        for loadgen in ("builtin", arguments.engine)[:: -1 if seed % 2 else 1]:
            for row in measure(loadgen, seed, arguments.overrides):
                rows[row["concurrency"]][loadgen].append(row)
                figures = (f"{metric} {row[metric]:.2f}" for metric in METRICS)
                print(f"{loadgen} at concurrency {row['concurrency']}:", *figures, flush=True)
    held = True
    for concurrency, by_client in rows.items():
        exact = all(
            row[f"total_{side}_tokens"] == row[f"server_{side}_tokens"]
            for row in by_client["builtin"]
            for side in ("input", "output")
        )
        print(f"concurrency {concurrency}: token counts {'are' if exact else 'ARE NOT'} the server's own")
        held &= exact
        for metric in METRICS:
            ours, theirs = (
                median(row[metric] for row in by_client[name]) for name in ("builtin", arguments.engine)
            )
            ratio = ours / theirs
            print(f"  {metric}: {ours:.2f}, which is {ratio:.3f} of {arguments.engine}'s own")
            held &= abs(ratio - 1) <= arguments.within
    return int(not held)


if __name__ == "__main__":
    sys.exit(main())
