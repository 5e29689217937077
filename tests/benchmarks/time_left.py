"""Runs a sweep, and compares the time left that it showed after each point with the truth.

python -m tests.benchmarks.time_left FOLDER +exp=quickstart osl=32 concurrency=1..16 load.requests_per_user=5
"""

import subprocess
import sys
import time
from pathlib import Path

from sweep.store.live import read_heartbeat
from sweep.store.results import Results

MAX_ERROR = 0.3  # once two points are done


def watch(folder, overrides):
    """Returns the first snapshot that had each count of finished points."""
    snapshots = {}
    with subprocess.Popen([sys.executable, "-m", "sweep", *overrides, f"results_dir={folder}"]) as run:
        while run.poll() is None:
            if (snapshot := read_heartbeat(folder)) and snapshot.seconds_left:
                snapshots.setdefault(snapshot.points.done, snapshot)
            time.sleep(0.2)
    return snapshots


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    snapshots = watch(folder, sys.argv[2:])
    end = max(row["finished_at"] for row in Results.open(folder).points)
    errors = []
    for done, snapshot in snapshots.items():
        shown, truth = snapshot.seconds_left, (end - snapshot.updated_at).total_seconds()
        print(f"After {done} points: {shown:.1f} s shown, {truth:.1f} s left, {shown / truth - 1:+.0%}")
        errors += [abs(shown / truth - 1)] if done >= 2 else []
    sys.exit(max(errors) > MAX_ERROR)
