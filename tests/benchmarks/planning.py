"""How long planning and a rehearsal take: python -m tests.benchmarks.planning"""

import statistics
import subprocess
import sys
import tempfile
import time


def seconds(*arguments, runs=3):
    times = []
    for _ in range(runs):
        began = time.monotonic()
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
        times.append(time.monotonic() - began)
    return statistics.median(times)


def main():
    plan = ("-m", "sweep", "plan", "--json")
    levels = f"concurrency={list(range(1, 1668))}"  # on six layouts: 10,002 points
    own_flag = "+recipe.vllm.args.max-num-seqs='$(concurrency)'"
    mtp = ("+exp=minimax_m3_mtp", "hardware=b300", "isl=1024", levels)
    floor = seconds("-c", "import hydra, pydantic.main")
    with tempfile.TemporaryDirectory() as folder:
        rehearsal = ("-m", "sweep", "+exp=minimax_m3_mtp", "cluster=rehearsal", f"results_dir={folder}")
        cases = [
            ("plan, 122 points", seconds(*plan, "+exp=minimax_m3_mtp"), 1.5),
            ("plan, 10,002 points on 6 servers", seconds(*plan, *mtp), 5),
            ("plan, 10,002 points on as many servers", seconds(*plan, *mtp, own_flag), 5),
            ("the same as text", seconds(*plan[:-1], *mtp, own_flag), 5),
            ("rehearsal, 122 points on 24 servers", seconds(*rehearsal, runs=1), 180),
        ]
    print(f"Importing Hydra and pydantic takes {floor:.2f} s.")
    for name, took, target in cases:
        print(f"{name:<42}{took:7.2f} s {took / floor:7.1f} x the imports {took / target:6.2f} of the target")
    return int(any(took > target for _, took, target in cases))


if __name__ == "__main__":
    sys.exit(main())
