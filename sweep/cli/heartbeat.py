"""Keeps a run's heartbeat file fresh, and prints its progress lines, from a small process of its own.

The driver may be busy for an hour with one download or one point. A thread could beat meanwhile, but it
would hold Python's lock while the driver times an endpoint's requests. So the driver sends a snapshot down
a pipe whenever something changes, and this process repeats the latest. If the pipe closes while the run
is still live, the driver was killed.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread

import msgspec

from sweep.cli.status import progress_line
from sweep.store.live import BEAT_S, RunSnapshot, write_heartbeat

_LAST_WRITE_S = 10
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


class Heartbeat:
    """The driver's end of the pipe. With `line_every_s=0`, no progress lines are printed."""

    def __init__(self, directory: Path, line_every_s: float) -> None:
        # Ctrl-C and Slurm signal every process, and this one must stay to say how the run ended.
        # It inherits the signals that are blocked here.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            argv = [sys.executable, "-m", __name__, str(directory), str(line_every_s)]
            self._process = subprocess.Popen(argv, stdin=subprocess.PIPE)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def send(self, snapshot: RunSnapshot) -> None:
        assert self._process.stdin
        with suppress(OSError):  # the sweep matters more than its heartbeat
            self._process.stdin.write(msgspec.json.encode(snapshot) + b"\n")
            self._process.stdin.flush()

    def close(self) -> None:
        try:
            self._process.communicate(timeout=_LAST_WRITE_S)
        except subprocess.TimeoutExpired:
            self._process.kill()


def _listen(news: SimpleQueue[tuple[RunSnapshot, float] | None]) -> None:
    """Empties the pipe at once, so that a slow disk never holds up the driver."""
    for line in sys.stdin.buffer:
        with suppress(msgspec.DecodeError):  # a signal may cut a line short
            news.put((msgspec.json.decode(line, type=RunSnapshot), time.monotonic()))
    news.put(None)


def _beat(directory: Path, line_every_s: float) -> None:
    news: SimpleQueue[tuple[RunSnapshot, float] | None] = SimpleQueue()
    Thread(target=_listen, args=(news,), daemon=True).start()
    if (latest := news.get()) is None:
        return
    printed_at, closed = time.monotonic(), False
    while True:
        snapshot = latest[0].after(time.monotonic() - latest[1])
        with suppress(OSError):  # a full disk is for the driver to report
            write_heartbeat(directory, snapshot.killed() if closed and snapshot.is_live else snapshot)
        if closed:
            return
        if line_every_s and snapshot.is_live and time.monotonic() - printed_at >= line_every_s:
            printed_at = time.monotonic()
            with suppress(OSError):  # whoever was reading has gone
                os.write(sys.stdout.fileno(), f"{progress_line(snapshot)}\n".encode())
        with suppress(Empty):
            item = news.get(timeout=min(BEAT_S, line_every_s or BEAT_S))
            while item:
                latest, item = item, None
                item = news.get_nowait()
            closed = True


if __name__ == "__main__":
    _beat(Path(sys.argv[1]), float(sys.argv[2]))
