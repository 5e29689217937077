"""Runs a small sweep of a real engine on the CPU."""

import ipaddress
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from sweep.analysis.validity import is_spoiled
from sweep.store.results import Results
from tests.serve.booting import eventually

SMALL = ("hardware=cpu", "isl=64", "osl=16", "num_requests=4", "warmup_requests=1")


def sweep(folder, *overrides):
    """Runs to a clean end, with every listening socket of the run on loopback and no process left."""
    mark = {"MARK": str(folder)}
    argv = [sys.executable, "-m", "sweep", *map(str, overrides), f"results_dir={folder}"]
    listening = set()

    def members():
        everyone = psutil.process_iter(["environ", "name"])
        marked = {p for p in everyone if (p.info["environ"] or {}).get("MARK") == str(folder)}
        with suppress(psutil.Error):  # a process that renames itself overwrites its environment
            marked.update(*(process.children(recursive=True) for process in list(marked)))
        return marked

    with subprocess.Popen(argv, env=os.environ | mark) as run:
        while run.poll() is None:
            pids = {process.pid for process in members()}
            listening |= {
                c.laddr.ip for c in psutil.net_connections() if c.pid in pids and c.status == "LISTEN"
            }
            time.sleep(2)
    results = Results.open(folder)
    # A test on the other core may starve this server. Tests that assert validity run alone.
    assert run.returncode == any(map(is_spoiled, results.points))
    assert {row["status"] for row in results.points} <= {"ok"}
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening), listening
    eventually(lambda: not members())
    return results


def assert_counts_are_the_servers_own(row):
    assert (row["status"], row["simulated"], row["failed"]) == ("ok", False, 0)
    assert row["total_input_tokens"] == row["server_input_tokens"]
    assert row["total_output_tokens"] == row["server_output_tokens"]
