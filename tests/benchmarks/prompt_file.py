"""The memory that planning a 200 MB prompt file takes: python -m tests.benchmarks.prompt_file"""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

SIZE = 200_000_000
MAX_TIMES_THE_SIZE = 2
TOOLS = [{"type": "function", "function": {"name": f"tool{n}", "parameters": {"a": n}}} for n in range(10)]


def chat(number):
    return {"messages": [{"role": "user", "content": f"{number} " + "some words " * 200}], "tools": TOOLS}


def share_gpt(number):
    return {"conversations": [{"from": "human", "value": f"{number} 你好 " + "some words " * 200}]}


def short(number):
    return {"prompt": f"{number} " + "some words " * 15}


CASES = {  # each is a record, and the text before, between and after the records
    "chats with tools, JSON Lines": (chat, "", "\n", ""),
    "ShareGPT, one JSON array": (share_gpt, "[", ",", "]"),
    "short prompts, JSON Lines": (short, "", "\n", ""),
}


def write(path, record, before, between, after):
    with path.open("wb") as file:
        for number in count():
            file.write(f"{between if number else before}{json.dumps(record(number))}".encode())
            if file.tell() >= SIZE:
                break
        file.write(after.encode())


def peak_bytes_of_planning(path):
    endpoint = ["+exp=endpoint", "url=http://127.0.0.1:1", "workload=prompts", f"load.file={path}"]
    planner = subprocess.Popen([sys.executable, "-m", "sweep", "plan", *endpoint], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(planner.pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024


def main():
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "prompts.json")
        for name, layout in CASES.items():
            write(path, *layout)
            began, peak = time.monotonic(), peak_bytes_of_planning(path)
            ratios.append(peak / path.stat().st_size)
            took = time.monotonic() - began
            print(f"{name:<32}{peak / 1e6:5.0f} MB {ratios[-1]:5.2f} x the file {took:5.0f} s", flush=True)
    return int(max(ratios) > MAX_TIMES_THE_SIZE)


if __name__ == "__main__":
    sys.exit(main())
