"""A run's progress: a live panel on a terminal, plain lines anywhere else."""

import os
import sys
import time
from contextlib import ExitStack

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from sweep.cluster.jobs import work_seconds
from sweep.plan.labels import lengths_label, load_label, server_label
from sweep.store.files import Row
from sweep.store.ledger import Ledger
from sweep.words import counted

_MOST_SERVERS_SHOWN = 12
_DRAWING_SHARE = 0.05  # of the driver's time, however large the plan


class Progress(ExitStack):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger, self._plan = ledger, ledger.plan
        self._boots: dict[str, Row] = {}
        self._began = time.monotonic()
        self._at_start: float | None = None
        self._last_error = ""
        self._next_draw = 0.0
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        # It is drawn between events, never from a thread that would delay a timed request.
        self._live = (
            Live(console=self._console, auto_refresh=False, transient=True) if sys.stdout.isatty() else None
        )
        if self._live:
            self.enter_context(self._live)

    def say(self, line: str) -> None:
        line = "".join(character if character.isprintable() else " " for character in line)
        try:
            self._console.print(line) if self._live else print(line, flush=True)
        except OSError:  # whoever was reading has gone; the sweep goes on
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def resumed(self) -> None:
        if done := len(self._ledger.done):
            self.say(f"Resuming: {counted(done, 'row')} already saved in {self._plan.results_dir}.")
        self._began, self._at_start = time.monotonic(), self._left()[1]

    def booting(self, boot: Row) -> None:
        self._boots[boot["boot_id"]] = boot
        gpus = f", GPUs {','.join(boot['gpu_ids'])}" if boot["gpu_ids"] else ""
        self.say(f"Booting {self._name(boot)} on {boot['node']}{gpus}")

    def saved(self, row: Row) -> None:
        what = row["eval"] if "eval" in row else f"{lengths_label(row)} {load_label(row)}"
        if row["status"] != "ok":
            outcome = row["status"] + (f": {row['error']}" if row["error"] != self._last_error else "")
            self._last_error = row["error"]
        elif "eval" in row:
            outcome = f"passed, score {row['score']:.3f}"
        else:
            outcome = f"{row['output_throughput']:,.1f} tok/s, median TTFT {row['median_ttft_ms']:,.1f} ms"
        total = "" if self._plan.config.search else f"/{len(self._plan.points) + len(self._plan.checks)}"
        simulated = " (simulated)" if row["simulated"] else ""
        self.say(f"[{len(self._ledger.done)}{total}] {self._name(row)} {what}: {outcome}{simulated}")
        self.refresh()

    def ended(self, boot: Row) -> None:
        del self._boots[boot["boot_id"]]
        if boot.get("error"):
            self._last_error = boot["error"]
            self.say(f"{self._name(boot)} on {boot['node']}: {boot['status']}: {boot['error']}")

    def refresh(self) -> None:
        if not self._live or self._at_start is None or (began := time.monotonic()) < self._next_draw:
            return
        servers, left = self._left()
        share = 1 - left / self._at_start if self._at_start else 1
        elapsed = time.monotonic() - self._began
        estimate = f", about {_clock(elapsed * (1 - share) / share)} left" if share > 0 else ""
        plan, done = self._plan, self._ledger.done
        points = sum("point_id" in row for row in done.values())
        counts = f"{len(plan.works) - servers}/{len(plan.works)} servers, {points}/{len(plan.points)} points"
        bar = Table.grid(padding=(0, 2))
        bar.add_row(ProgressBar(1, share, width=24), Text(f"{counts}, {_clock(elapsed)} so far{estimate}"))
        running = [
            Text(
                f"  {self._name(boot)} on {boot['node']}: {'measuring' if 'ready_at' in boot else 'booting'}",
                "dim",
            )
            for boot in list(self._boots.values())[:_MOST_SERVERS_SHOWN]
        ]
        self._live.update(Group(bar, *running), refresh=True)
        self._next_draw = began + (time.monotonic() - began) / _DRAWING_SHARE

    def _left(self) -> tuple[int, float]:
        """The servers that have work left, and a guess at its size."""
        left = [rest for work in self._plan.works if (rest := self._ledger.left(work))]
        return len(left), sum(work_seconds(work, booted=self._is_up(work.server.id)) for work in left)

    def _is_up(self, server_id: str) -> bool:
        up = (boot["server_id"] for boot in self._boots.values() if "ready_at" in boot)
        return bool(self._plan.config.url) or server_id in up

    def _name(self, row: Row) -> str:
        return server_label(row, with_arm=len(self._plan.arms) > 1)


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes}:{rest:02}"
