"""The heartbeat file, in which a run says what it is doing. Any machine that sees the folder can read it."""

import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

import msgspec

from sweep.core.files import replacing

HEARTBEAT_FILE = ".heartbeat.json"
BEAT_S = 3.0
INVALID = "invalid"  # stands for the status of a point that ran to its end, and is not valid
_RECENT = timedelta(seconds=30)
_MAX_CLOCK_SKEW = timedelta(days=1)

RunState = Literal["staging", "running", "finished", "stopped", "killed"]


class Tally(msgspec.Struct, frozen=True):
    done: int
    total: int


class RunningServer(msgspec.Struct, frozen=True):
    server: str
    node: str | None
    gpu_ids: list[str]
    phase: Literal["booting", "measuring", "evaluating", "stopping"]
    current: str | None  # the point or the eval
    seconds: float  # spent on this boot, point or eval so far
    log: str | None


class FailureCause(msgspec.Struct, frozen=True):
    server: str
    node: str | None
    status: str
    error: str
    log: str | None
    rows: list[str]  # the points and evals that it failed; none if its server was tried again


class RunSnapshot(msgspec.Struct, frozen=True, kw_only=True):
    """A run at one moment. `status --json` prints it, and docs/reference/commands.md has each key."""

    experiment: str
    simulated: bool
    state: RunState
    message: str | None = None
    driver: str | None = None
    updated_at: datetime | None = None
    elapsed_s: float | None = None
    seconds_left: float | None = None
    overdue_in_s: float | None = None
    may_grow: bool = False  # the totals and the time left are those of the repeats that are wanted so far
    points: Tally | None = None
    evals: Tally | None = None
    servers: Tally | None = None
    running: list[RunningServer] = []
    failures: list[FailureCause] = []

    @property
    def is_live(self) -> bool:
        return self.state in ("staging", "running")

    def after(self, seconds: float) -> "RunSnapshot":
        """The same run some seconds later, if nothing has finished meanwhile."""
        expected = min(seconds, self.overdue_in_s or 0)
        return msgspec.structs.replace(
            self,
            updated_at=datetime.now(UTC),
            elapsed_s=round((self.elapsed_s or 0) + seconds, 1),
            seconds_left=self.seconds_left and round(max(self.seconds_left - expected, 0), 1),
            overdue_in_s=self.overdue_in_s and round(self.overdue_in_s - expected, 1),
            running=[msgspec.structs.replace(s, seconds=round(s.seconds + seconds, 1)) for s in self.running],
        )

    def killed(self) -> "RunSnapshot":
        return msgspec.structs.replace(self, state="killed", seconds_left=None, overdue_in_s=None)


def write_heartbeat(directory: Path, snapshot: RunSnapshot) -> None:
    """A reader sees the old file or the new one. It is not synced to disk, since it holds no result."""
    with replacing(directory / HEARTBEAT_FILE, sync=False) as partial:
        partial.write_bytes(msgspec.json.encode(snapshot))


def read_heartbeat(directory: Path, watch_s: float = 3 * BEAT_S + 1) -> RunSnapshot | None:
    """Returns None if the folder has no heartbeat that can be read.

    A heartbeat that looks old may only come from a machine whose clock differs from ours. So we watch the
    file for a few beats, and call the run killed only if the file does not change.
    """
    first = _read(directory)
    if first is None or first.updated_at is None or not first.is_live:
        return first
    age = datetime.now(UTC) - first.updated_at
    if abs(age) < _RECENT:
        return first
    deadline = time.monotonic() + (watch_s if age < _MAX_CLOCK_SKEW else 0)
    while time.monotonic() < deadline:
        time.sleep(0.1)
        if (latest := _read(directory)) and latest != first:
            return latest
    return first.killed()


def _read(directory: Path) -> RunSnapshot | None:
    try:
        return msgspec.json.decode((directory / HEARTBEAT_FILE).read_bytes(), type=RunSnapshot)
    except (OSError, msgspec.DecodeError):
        return None
