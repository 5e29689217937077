"""The time and memory that `explain` takes for eight ranks' synthetic traces.

python -m tests.benchmarks.explain

In a real trace most events are Python's calls, which are quickly passed over. These have only kernels and
their launches, which are all kept.
"""

import gzip
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.profiles.synthetic import Step, events, write

RANKS, SIZES_MB = 8, (50, 200)
MAX_SECONDS, MAX_MB, NOISE = 60, 2000, 1.25


def write_ranks(folder, megabytes):
    """Returns the size of one rank's trace, unpacked."""

    def of(steps):
        return events([Step()] * steps, layers=100, launch_us=5, python_calls=0)

    step_bytes = write(folder / "sample/trace.json", of(10)).stat().st_size / 10
    first = write(folder / "rank0.pt.trace.json.gz", of(int(megabytes * 1e6 / step_bytes) + 1))
    for rank in range(1, RANKS):
        (folder / f"rank{rank}.pt.trace.json.gz").hardlink_to(first)
    with gzip.open(first) as file:
        return file.seek(0, os.SEEK_END) / 1e6


def measure(megabytes):
    with tempfile.TemporaryDirectory() as folder:
        size, began = write_ranks(Path(folder), megabytes), time.monotonic()
        with subprocess.Popen(
            [sys.executable, "-m", "sweep", "explain", folder], stdout=subprocess.PIPE
        ) as run:
            assert f"the slowest of {RANKS} ranks".encode() in run.stdout.read()
            usage = os.wait4(run.pid, 0)[2]
    seconds, peak = time.monotonic() - began, usage.ru_maxrss * 1024 / 1e6
    cpu = usage.ru_utime + usage.ru_stime
    print(f"{RANKS} traces of {size:.0f} MB: {seconds:.1f} s, {cpu:.1f} s of CPU, {peak:.0f} MB at the peak")
    return size, seconds, peak


if __name__ == "__main__":
    small, large = map(measure, SIZES_MB)
    size, seconds, memory = (after / before for before, after in zip(small, large, strict=True))
    print(f"{size:.1f} times the size took {seconds:.1f} times the time and {memory:.1f} times the memory.")
    sys.exit(large[1] > MAX_SECONDS or large[2] > MAX_MB or max(seconds, memory) > NOISE * size)
