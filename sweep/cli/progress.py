"""A run's progress: a live panel on a terminal, plain lines anywhere else, and the heartbeat file."""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from sweep.analysis.divergence import has_logprobs
from sweep.analysis.limits import Meets, check_limits, judged_value, overload, rate_shortfall
from sweep.analysis.names import task_name
from sweep.analysis.rows import passed_eval
from sweep.analysis.validity import is_spoiled
from sweep.cli.heartbeat import Heartbeat
from sweep.cli.status import counts_and_times, printable, server_line
from sweep.cluster.tracker import RunTracker
from sweep.core.words import counted, marked
from sweep.report.sections.drift import own_variation_note
from sweep.store.files import Row
from sweep.store.ledger import Ledger
from sweep.store.live import HEARTBEAT_FILE, RunSnapshot

_FIGURES = {"output_throughput": "{:,.1f} tok/s", "median_ttft_ms": "median TTFT {:,.1f} ms"}
_ANSWERS = {Meets.YES: "within the limits", Meets.NO: "misses the limits", Meets.UNDECIDED: "undecided"}
_MAX_SERVERS_SHOWN = 12
_REFRESH_SHARE = 0.05  # of the driver's time, however large the plan
_LINE_EVERY_S = 50  # the line goes out with the next beat, which is still within the minute


class Progress(ExitStack):
    def __init__(self, ledger: Ledger, line_every_s: float = _LINE_EVERY_S) -> None:
        super().__init__()
        self._ledger, self._plan, self._tracker = ledger, ledger.plan, RunTracker(ledger)
        self._last_error = ""
        self._next_refresh = 0.0
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        # It is drawn between events, never from a thread that would delay a timed request.
        self._live = (
            Live(console=self._console, auto_refresh=False, transient=True) if sys.stdout.isatty() else None
        )
        if self._live:
            self.enter_context(self._live)
        self._heartbeat = Heartbeat(ledger.directory.path, 0 if self._live else line_every_s)
        self.push(self._end)
        self._show()

    def say(self, line: str) -> None:
        """Prints news of staging or of the nodes. `status` shows the latest."""
        self._print(line)
        self._tracker.message = line
        if self._tracker.state == "staging":
            self._show()

    def resumed(self) -> None:
        if done := len(self._ledger.done):
            self._print(f"Resuming: {counted(done, 'row')} already saved in {self._plan.results_dir}.")
        for line in self._ledger.replacements.lines():
            self._print(line)
        self._tracker.resumed()
        self._show()

    def booting(self, boot: Row) -> None:
        self._tracker.booting(boot)
        if self._tracker.on_endpoint:
            self._show()
            return
        gpus = f", GPUs {','.join(boot['gpu_ids'])}" if boot["gpu_ids"] else ""
        self._print(f"Booting {self._plan.names.boot(boot)} on {boot['node']}{gpus}")

    def saved(self, row: Row) -> None:
        if row["status"] != "ok":
            outcome = row["status"] + (f": {row['error']}" if row["error"] != self._last_error else "")
            self._last_error = row["error"]
        elif has_logprobs(row):
            outcome = own_variation_note(row)
        elif "eval" in row:
            outcome = f"{'passed' if passed_eval(row) else 'no floor to pass'}, score {row['score']:.3f}"
        elif row["profiled"]:  # its figures include the time in which the server wrote its traces
            outcome = "profiled"
        else:
            outcome = _outcome_of(row, self._plan.config.limits)
            if row["point_id"] not in self._ledger.done:
                outcome += " Measuring it again."
        config = self._plan.config
        is_open_ended = config.search or config.tune.boots or config.stopping_rule or self._plan.history
        total = "" if is_open_ended else f"/{len(self._plan.points) + len(self._plan.evals)}"
        name = f"{self._plan.names.boot(row)}, {task_name(row)}"
        self._print(marked(f"[{len(self._ledger.done)}{total}] {name}: {outcome}", row["simulated"]))
        self._tracker.saved(row)
        if self._tracker.on_endpoint and row.get("started_at"):
            self._show()  # nothing calls `refresh` during the point that comes next
        else:
            self.refresh()

    def ended(self, boot: Row) -> None:
        self._tracker.ended(boot)
        if boot.get("error"):
            self._last_error = boot["error"]
            name = self._plan.names.boot(boot)
            self._print(f"{name} on {boot['node']}: {boot['status']}: {boot['error']}")

    def refresh(self) -> None:
        self._tracker.notice_ready_servers()
        if time.monotonic() >= self._next_refresh:
            self._show()

    def _print(self, line: str) -> None:
        try:
            if self._live:
                self._console.print(printable(line))
            else:  # in one write, so that a progress line cannot land inside it
                print(f"{printable(line)}\n", end="", flush=True)
        except OSError:  # whoever was reading has gone; the sweep goes on
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def _show(self) -> None:
        began = time.monotonic()
        self._heartbeat.send(run := self._tracker.snapshot())
        if self._live and run.points:
            self._live.update(_panel(run), refresh=True)
        self._next_refresh = began + (time.monotonic() - began) / _REFRESH_SHARE

    def _end(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._tracker.end((str(error) or repr(error)) if isinstance(error, Exception) else None)
            self._heartbeat.send(self._tracker.snapshot())
        finally:
            self._heartbeat.close()
        directory = self._ledger.directory
        if not self._ledger.begun and any(directory.rows.values()):
            with suppress(OSError):  # this run changed nothing, so `status` goes on describing the tables
                (directory.path / HEARTBEAT_FILE).unlink()


def _outcome_of(point: Row, limits: Mapping[str, float]) -> str:
    values = {name: judged_value(point, name) if name in limits else point.get(name) for name in _FIGURES}
    known = [_FIGURES[name].format(value) for name, value in values.items() if value is not None]
    parts = [", ".join(known) or "ok"]
    if clause := rate_shortfall(point):
        parts.append(clause)
    if is_spoiled(point):
        parts.append(f"not valid: {point['invalid_reason']}")
    elif limits:
        answer, reason = check_limits(point, limits)
        is_news = reason and reason != overload(point)
        parts.append(f"{_ANSWERS[answer]}: {reason}" if is_news else _ANSWERS[answer])
    return "; ".join(parts)


def _panel(run: RunSnapshot) -> Group:
    tallies = [tally for tally in (run.points, run.evals) if tally]
    total, done = sum(tally.total for tally in tallies), sum(tally.done for tally in tallies)
    bar = Table.grid(padding=(0, 2))
    bar.add_row(ProgressBar(total, done, width=24), Text(counts_and_times(run)))
    servers = run.running[:_MAX_SERVERS_SHOWN]
    return Group(bar, *(Text(printable(f"  {server_line(server)}"), "dim") for server in servers))
