"""The time and memory that it takes to refuse input past a limit: python -m tests.benchmarks.refusals"""

import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from tests.plan.test_input_limits import CHAT, SMALL, aliased, interpolated

MAX_S, MAX_BYTES = 10, 3e9
EXAMPLE = Path(__file__).resolve().parents[2] / "results/example"
TRACE_START = '{"requests": [{"t": 0, "in": 64, "out": 1, "hash_ids": ['
CHAT_START = '{"messages": [{"role": "user", "content": "'


def sessions(start, unit, mebibytes, end=""):
    block = (unit * (2**20 // len(unit))).encode()
    with gzip.open("sessions.json.gz", "wb", compresslevel=1) as file:
        for piece in (start.encode(), *[block] * mebibytes, end.encode()):
            file.write(piece)
    return ["plan", *SMALL, "workload=sessions", "load.file=sessions.json.gz"]


def recipe(text):
    Path("exp").mkdir(exist_ok=True)
    Path("exp/mine.yaml").write_text(text)
    return ["plan", "--config-dir", ".", "+exp=mine", *SMALL]


def overlay(text):
    Path("theirs.json").write_text(text)
    return ["report", str(EXAMPLE), "theirs.json", "--out", "."]


RESULT = {"hw": "a", "model": "b", "framework": "c", "conc": 1, "median_intvty": 1, "output_tput_per_gpu": 1}
CASES = {
    "One 512 MiB session of ids": lambda: sessions(TRACE_START, "12345,", 512, "0]}]}"),
    "The same, inside an array": lambda: sessions("[" + TRACE_START, "12345,", 512, "0]}]}]"),
    "One 512 MiB session of text": lambda: sessions(CHAT_START + "\U0001f600", "word ", 512, '"}]}'),
    "One 512 MiB session of empty calls": lambda: sessions('{"requests": [', "{},", 512, "{}]}"),
    "1.9 million empty sessions": lambda: sessions("", '{"messages":[]}\n', 29),
    "5 million sessions, as JSON Lines": lambda: sessions("", json.dumps(CHAT) + "\n", 250),
    "5 million sessions, as an array": lambda: sessions("[", json.dumps(CHAT) + ",", 250, "{}]"),
    "A gzip file of 5 GiB of spaces": lambda: sessions("", " ", 5120),
    "A recipe that aliases one long string": lambda: recipe(aliased("x" * 9000, 5)),
    "A recipe that interpolates one long string": lambda: recipe(interpolated(9)),
    "A recipe that is nested 100,000 deep": lambda: recipe("notes: " + "[" * 100_000 + "]" * 100_000),
    "256 images of 8192x8192": lambda: [
        "plan",
        *SMALL,
        "workload=images",
        "load.images=256",
        "load.image_size=8192x8192",
    ],
    "A tuning axis of 1,000 values": lambda: ["plan", *SMALL, "+axes.args.seed=range(1000)", "tune.boots=8"],
    "An overlay of 500,000 results": lambda: overlay(json.dumps([RESULT] * 500_000)),
}


def refuse(argv):
    began = time.monotonic()
    command = subprocess.Popen([sys.executable, "-m", "sweep", *argv], stderr=subprocess.PIPE, text=True)
    error = command.stderr.read()
    _, status, usage = os.wait4(command.pid, 0)
    assert os.waitstatus_to_exitcode(status) == 2 and re.search("limit|at most|maximum", error), error
    return time.monotonic() - began, usage.ru_maxrss * 1024


def main():
    missed = False
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name, prepare in CASES.items():
            seconds, peak = refuse(prepare())
            missed |= seconds > MAX_S or peak > MAX_BYTES
            print(f"{name:<44}{seconds:5.1f} s {peak / 1e6:6.0f} MB", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
