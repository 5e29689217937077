"""Runs the real command in the background, and reads what it leaves."""

import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from sweep.plan.plan import make_plan
from sweep.store.files import read_journal
from sweep.store.results import Results

ROOT = Path(__file__).parents[2]
CONF = Path(__file__).with_name("conf")
SWEEP = (sys.executable, "-m", "sweep")
STAND_IN = "sweep.rehearsal.server"


def drill(*overrides):
    return make_plan(["+exp=drill", *overrides], CONF)


def until(condition, what, wait_s=120):
    deadline = time.monotonic() + wait_s
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Waited {wait_s} s for {what}."
        time.sleep(0.05)
    return found


def command_of(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def matching(processes, text):
    return [process for process in processes if text in command_of(process)]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def kill(processes):
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


class Drill:
    """One results directory, and the runs that fill it."""

    def __init__(self, folder, *overrides):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.overrides = folder, overrides
        self.results_dir, self.log = folder / "results", folder / "output"
        self.words = ["--config-dir", str(CONF), "+exp=drill", *overrides, f"results_dir={self.results_dir}"]
        self.process = None

    def start(self, *more, command=SWEEP, env=None):
        env = os.environ | {"DRILL": str(self.folder)} | (env or {})
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*command, *self.words, *more],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self

    def finish(self, status=0, wait_s=240):
        try:
            assert self.process.wait(wait_s) == status, self.output
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise AssertionError(f"It still ran after {wait_s} s:\n{self.output}") from None

    @property
    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    @property
    def results(self):
        return Results.open(self.results_dir)

    def processes(self):
        """Whatever these runs started, wherever it now hangs in the tree."""
        everything = psutil.process_iter(["environ"])
        return [p for p in everything if (p.info["environ"] or {}).get("DRILL") == str(self.folder)]

    def history(self):
        """Every point's row that was ever saved, superseded or not."""
        journal = read_journal(self.results_dir / "journal.jsonl")
        return list({row["row_id"]: row for table, row in journal if table == "points"}.values())

    def wait_for_points(self, more):
        wanted = self.output.count("tok/s,") + more

        def reached():
            assert self.process is None or self.process.poll() is None, self.output
            return self.output.count("tok/s,") >= wanted

        until(reached, f"{more} more points in {self.log}")

    def assert_each_point_once(self):
        planned = Counter(point.id for point in drill(*self.overrides).points)
        current = self.results.points
        assert Counter(row["point_id"] for row in current if row["status"] == "ok") == planned, self.output
        assert len(current) == len(planned)
        assert Counter(row["point_id"] for row in self.history() if row["status"] == "ok") == planned
