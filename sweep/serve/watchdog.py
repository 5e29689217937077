"""Runs one command, and leaves nothing of it behind once its owner lets go or dies.

The owner writes a line of JSON to stdin and keeps stdin open. On stdout it reads the watchdog's and the
command's process ids, then the command's exit status, and at last end-of-file, when everything is gone.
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

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    order = json.loads(sys.stdin.buffer.readline())
    # Ray kills a dead actor's children and its process group. A grandchild in its own session is spared.
    if os.fork():
        os._exit(0)
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans come to us, wherever they hide
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if order["cpus"]:
        os.sched_setaffinity(0, order["cpus"])
    try:
        _supervise(order["argv"], order["env"])
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _end_descendants(order["stop_s"])
        if order["cleanup"]:
            with suppress(OSError, subprocess.TimeoutExpired):
                quiet = subprocess.DEVNULL
                subprocess.run(order["cleanup"], env=order["env"], stdout=quiet, stderr=quiet, timeout=60)
        if order["scratch"]:
            shutil.rmtree(order["scratch"], ignore_errors=True)


def _supervise(argv: list[str], env: dict[str, str]) -> None:
    try:
        command = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True)
    except (OSError, ValueError) as error:
        print(f"Error: cannot start {argv[0]}: {error}", file=sys.stderr)
        return _tell(f"{os.getpid()} 0\n127")
    _tell(f"{os.getpid()} {command.pid}")
    while command.poll() is None:
        if select.select([sys.stdin], [], [], 0.1)[0]:
            return None
    return _tell(str(command.returncode))


def _tell(line: str) -> None:
    with suppress(BrokenPipeError):
        os.write(1, f"{line}\n".encode())


def _end_descendants(grace_s: float) -> None:
    deadline = time.monotonic() + grace_s
    asked: set[psutil.Process] = set()
    while left := psutil.Process().children(recursive=True):
        for process in left:
            with suppress(psutil.Error):
                if time.monotonic() > deadline:
                    process.kill()
                elif process not in asked:
                    process.terminate()
        asked.update(left)
        time.sleep(0.02)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


if __name__ == "__main__":
    main()
