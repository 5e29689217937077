"""The time that the runner itself takes between two points and between two servers.

python -m tests.benchmarks.overhead

Eight stand-in servers take turns on one slot. A gap runs from the end of one timed window to the start of
the next, so the gap between servers includes the stand-in's own start.
"""

import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

from tests.cluster.sweeps import Drill

MOST_SECONDS = {"points": 0.5, "servers": 3}
SWEEP = ("cluster=rehearsal", "exclusive=true", "isl=1024", "osl=4", "concurrency=1..32", "warmup_requests=0")


def measure_gaps(folder):
    # A first run compiles the bytecode that an ordinary install has.
    env = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    Drill(folder / "first", *SWEEP).start(env=env).finish()
    run = Drill(folder / "timed", *SWEEP, "repeats=8")
    run.start(env=env).finish()
    gaps = {"points": [], "servers": []}
    for earlier, later in pairwise(sorted(run.results.points, key=lambda row: row["started_at"])):
        between = "points" if earlier["boot_id"] == later["boot_id"] else "servers"
        gaps[between].append((later["started_at"] - earlier["finished_at"]).total_seconds())
    return gaps


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        gaps = measure_gaps(Path(folder))
    for between, seconds in gaps.items():
        print(
            f"Between {between}: median {median(seconds):.3f} s, longest {max(seconds):.3f} s "
            f"of {len(seconds)}; the target is {MOST_SECONDS[between]} s"
        )
    missed = [between for between, seconds in gaps.items() if max(seconds) > MOST_SECONDS[between]]
    sys.exit(f"Missed: between {' and '.join(missed)}" if missed else 0)
