"""Runs one command, and stops all of its processes when the owner asks for that or dies.

The owner is the process that started the watchdog. It writes one line of JSON to the watchdog's stdin,
which describes the command, and then keeps stdin open. The command is stopped when stdin closes, which
also happens if the owner is killed.

The watchdog writes two lines to stdout. The first holds its own process id and the command's. The second
holds the command's exit status, if the command ends by itself. Stdout closes once every process is gone.
"""

import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

NAME = "sweep-watchdog"
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    # When an actor dies, Ray kills its children and its process group. The watchdog has to outlive that
    # to clean up, so it becomes a grandchild with a session of its own.
    if os.fork():
        os._exit(0)
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # the command's orphans become our children
    ctypes.CDLL(None).prctl(_PR_SET_NAME, NAME.encode())
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if request["cpus"]:
        os.sched_setaffinity(0, request["cpus"])
    try:
        _supervise(request["argv"], request["env"])
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _end_descendants(request["stop_s"])
        if request["cleanup"]:
            with suppress(OSError, subprocess.TimeoutExpired):
                quiet = subprocess.DEVNULL
                subprocess.run(request["cleanup"], env=request["env"], stdout=quiet, stderr=quiet, timeout=60)
        if request["scratch"]:
            shutil.rmtree(request["scratch"], ignore_errors=True)


def _supervise(argv: list[str], env: dict[str, str]) -> None:
    """Starts the command, and returns when it exits or when the owner closes stdin."""
    try:
        command = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True)
    except (OSError, ValueError) as error:
        print(f"Error: cannot start {argv[0]}: {error}", file=sys.stderr)
        return _report(f"{os.getpid()} 0\n127")
    _report(f"{os.getpid()} {command.pid}")
    while command.poll() is None:
        if select.select([sys.stdin], [], [], 0.1)[0]:
            return None
    return _report(str(command.returncode))


def _report(line: str) -> None:
    with suppress(BrokenPipeError):
        os.write(1, f"{line}\n".encode())


def _end_descendants(grace_s: float) -> None:
    """Sends each process SIGTERM once, and SIGKILL to those that are left after `grace_s`."""
    deadline = time.monotonic() + grace_s
    terminated: set[psutil.Process] = set()
    while left := psutil.Process().children(recursive=True):
        for process in left:
            with suppress(psutil.Error):
                if time.monotonic() > deadline:
                    process.kill()
                elif process not in terminated:
                    process.terminate()
        terminated.update(left)
        time.sleep(0.02)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


if __name__ == "__main__":
    main()
