"""Follows a run's boots and rows on the driver, and makes the snapshots that show its progress."""

import os
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from msgspec.structs import replace

from sweep.analysis.limits import failures_among
from sweep.analysis.names import Names, lengths_name, task_name
from sweep.analysis.rows import search_of
from sweep.cluster.durations import Durations, Task, boot_task, tasks_of
from sweep.cluster.placement import take_turns
from sweep.cluster.recorder import secrets_of
from sweep.core.errors import Status
from sweep.core.redact import hide_text, scrub, secrets_in
from sweep.model import Server, Work
from sweep.plan.plan import Plan
from sweep.store.files import Row
from sweep.store.ledger import Ledger
from sweep.store.live import INVALID, FailureCause, RunningServer, RunSnapshot, RunState, Tally
from sweep.store.results import Results
from sweep.strategy.search import steps_of


class TimeLeft:
    def __init__(self, plan: Plan, durations: Durations) -> None:
        self._durations, self._first_candidate = durations, plan.works[0]
        self._gpus: Counter[str | None] = Counter()  # the most that were in use at once, by GPU type
        self._servers_at_once = 1
        # Servers in one of these groups run one after another.
        self._groups = [[work.server for work in works] for works in take_turns(plan.works, plan.arms)]

    def saw_running(self, servers: Sequence[Server]) -> None:
        in_use: Counter[str | None] = Counter()
        for server in servers:
            in_use[server.hardware] += server.gpus or 0
        self._gpus |= in_use
        self._servers_at_once = max(self._servers_at_once, len(servers))

    def estimate(
        self, tasks: Mapping[str, Sequence[Task]], spent: Mapping[str, float]
    ) -> tuple[float | None, float | None]:
        """Returns the seconds left, and the seconds until every running task is overdue.

        `tasks` holds each server's unfinished tasks in order. `spent` holds, for each running server, the
        seconds that its first task has taken so far. Both results are None while too little has finished.
        """
        seconds, due = {}, []
        for server_id, its_tasks in tasks.items():
            if not all(map(self._durations.knows, its_tasks)):
                return None, None
            expected = list(map(self._durations.seconds, its_tasks))
            if server_id in spent:
                expected[0] = max(expected[0] - spent[server_id], 0)
                due.append(expected[0])
            seconds[server_id] = sum(expected)
        return max(self._bounds(seconds), default=0), max(due, default=None)

    def of_tuning(self, boots: int, spent: Iterable[float]) -> float | None:
        """Tuning has yet to choose its servers, so each of the `boots` that are left is a typical one.

        `spent` holds the seconds that each of those which are running has had so far.
        """
        if not self._durations.knows_setup(self._first_candidate.server):
            return None
        each = self._durations.candidate_seconds(self._first_candidate)
        running = [max(each - seconds, 0) for seconds in spent]
        waiting = max(boots - len(running), 0)
        spread = (sum(running) + waiting * each) / self._servers_at_once
        return max([spread, *running, each if waiting else 0])

    def _bounds(self, seconds: Mapping[str, float]) -> Iterator[float]:
        """The run lasts as long as its longest group, and as long as each GPU type needs for its work."""
        gpu_seconds: dict[str | None, float] = defaultdict(float)
        gpus = self._gpus.copy()
        for group in self._groups:
            total, server = sum(seconds.get(each.id, 0) for each in group), group[0]
            gpu_seconds[server.hardware] += total * (server.gpus or 1)
            gpus[server.hardware] = max(gpus[server.hardware], (server.gpus or 1) if total else 1)
            yield total
        yield from (total / gpus[gpu_type] for gpu_type, total in gpu_seconds.items())


@dataclass
class _OpenBoot:
    row: Row  # its recorder adds `ready_at` once the server is up
    work: Work
    ready: bool
    began: float = field(default_factory=time.monotonic)
    task_began: float = field(default_factory=time.monotonic)

    def end_task(self) -> float:
        began, self.task_began = self.task_began, time.monotonic()
        return self.task_began - began


class RunTracker:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._plan = ledger, (plan := ledger.plan)
        self._began = time.monotonic()
        self.on_endpoint = bool(plan.works[0].server.url)
        self._boots: dict[str, _OpenBoot] = {}
        self._failed_boots: list[Row] = []
        self._durations = Durations()
        self._time_left = TimeLeft(plan, self._durations)
        self._hide = cache(lambda text: scrub(hide_text(text), self._secrets))
        self._resumed = False
        self.state: RunState = "staging"
        self.message: str | None = None

    @property
    def _works(self) -> dict[str, Work]:
        return {work.server.id: work for work in self._ledger.works()}

    def resumed(self) -> None:
        """Learns from what earlier runs saved. An endpoint has yet to stage its tokenizer."""
        self._resumed = True
        if not self.on_endpoint:
            self.state, self.message = "running", None
        for row in self._ledger.done.values():
            self._durations.learn_row(row)
        works = self._works
        for row in self._ledger.directory.rows["boots"].values():
            if row["server_id"] in works and row["simulated"] == self._plan.config.simulated:
                self._durations.learn_boot(row)
                self._durations.learn_candidate(row)

    def booting(self, row: Row) -> None:
        if self.on_endpoint:
            self.state, self.message = "running", None
        self._boots[row["boot_id"]] = _OpenBoot(row, self._works[row["server_id"]], ready=self.on_endpoint)
        self._time_left.saw_running([boot.work.server for boot in self._boots.values()])

    def notice_ready_servers(self) -> None:
        for boot in self._boots.values():
            if not boot.ready and "ready_at" in boot.row:
                boot.ready = True
                self._durations.learn(boot_task(boot.work.server), boot.end_task())

    def saved(self, row: Row) -> None:
        if boot := self._boots.get(row.get("boot_id", "")):
            self._durations.learn_row(row, boot.end_task())

    def ended(self, row: Row) -> None:
        del self._boots[row["boot_id"]]
        self._durations.learn_candidate(row)
        if row.get("error"):
            self._failed_boots.append(row)

    def end(self, error: str | None) -> None:
        unfinished = not self._resumed or any(map(self._ledger.left, self._works.values()))
        self.state, self.message = "stopped" if error or unfinished else "finished", error
        self._boots.clear()

    def snapshot(self) -> RunSnapshot:
        plan, now = self._plan, time.monotonic()
        run = RunSnapshot(
            experiment=plan.experiment,
            simulated=plan.config.simulated,
            state=self.state,
            message=self.message and self._hide(self.message),
            driver=socket.gethostname(),
            elapsed_s=now - self._began,
        )
        if not self._resumed:  # which rows are done depends on the engine builds that staging finds
            return run
        left = {name: rest for name, work in self._works.items() if (rest := self._ledger.left(work))}
        may_grow = bool(plan.config.stopping_rule or plan.history)
        works = self._wanted() if may_grow else plan.works
        points, evals = sum(len(work.points) for work in works), sum(len(work.evals) for work in works)
        failed = [*self._failed_boots, *self._ledger.failures()]
        run = replace(
            run,
            points=Tally(points - sum(len(work.points) for work in left.values()), points),
            evals=Tally(evals - sum(len(work.evals) for work in left.values()), evals),
            servers=None if self.on_endpoint else Tally(len(self._works) - len(left), len(self._works)),
            may_grow=run.is_live and may_grow,
            running=[self._running(b, left.get(b.work.server.id), now) for b in self._boots.values()],
            failures=_failure_causes(failed, plan.names, self._hide),
        )
        run = _with_tuning_progress(run, self._ledger)
        if not run.is_live or plan.history:  # how many boots a bisection will take is not known
            return run
        if plan.config.tune.boots and run.servers:
            spent = [now - boot.began for boot in self._boots.values()]
            boots = run.servers.total - run.servers.done
            return replace(run, seconds_left=self._time_left.of_tuning(boots, spent))
        seconds_left, overdue_in_s = self._estimate(left, now)
        return replace(run, seconds_left=seconds_left, overdue_in_s=overdue_in_s)

    def _wanted(self) -> list[Work]:
        """Each server that the strategy wants so far, with what it wants of it."""
        strategy, done = self._ledger.strategy, self._ledger.done
        return [
            Work(work.server, tuple(strategy.points(work, done)), tuple(strategy.evals(work, done)))
            for work in self._ledger.works()
        ]

    def _estimate(self, left: dict[str, Work], now: float) -> tuple[float | None, float | None]:
        ready = {boot.work.server.id for boot in self._boots.values() if boot.ready}
        tasks = {}
        for server_id, work in left.items():
            boots = [] if self.on_endpoint or server_id in ready else [boot_task(work.server)]
            tasks[server_id] = boots + tasks_of(work, self._ledger.done)
        spent = {boot.work.server.id: now - boot.task_began for boot in self._boots.values()}
        return self._time_left.estimate(tasks, spent)

    def _running(self, boot: _OpenBoot, left: Work | None, now: float) -> RunningServer:
        """A server does its points in order and then its evals, so the first that is left is under way."""
        row, seconds = boot.row, now - boot.task_began
        name, gpu_ids = self._plan.names.boot(row), row.get("gpu_ids", [])
        server = RunningServer(name, row.get("node"), gpu_ids, "booting", None, seconds, row.get("log"))
        if not boot.ready:
            return server
        if left is None:
            return replace(server, phase="stopping")
        if not left.points:
            return replace(server, phase="evaluating", current=left.evals[0].eval.name)
        point = left.points[0]
        if not point.search:
            return replace(server, phase="measuring", current=task_name(point.columns()))
        workload, done = lengths_name(point.columns()) or point.workload, steps_of(point, self._ledger.done)
        return replace(server, phase="measuring", current=f"{workload} search step {len(done) + 1}")

    @cached_property
    def _secrets(self) -> set[str]:
        servers = {work.server.recipe_id: work.server for work in self._plan.works}.values()
        return secrets_in((), os.environ).union(*map(secrets_of, servers))


def _with_tuning_progress(run: RunSnapshot, ledger: Ledger) -> RunSnapshot:
    """Most of the plan's servers never run, so the totals are those of the boots that the budget allows."""
    if not (outcome := ledger.strategy.outcome(ledger.done)):
        return run
    left = list(filter(None, map(ledger.left, ledger.works())))
    over = len(ledger.works()) - len(left)
    to_come = 0 if outcome["finished"] else max(outcome["budget"] - over, len(left))
    points = sum("point_id" in row for row in ledger.done.values())
    evals = len(ledger.done) - points
    points_left = sum(len(work.points) for work in left)
    points_left += max(to_come - len(left), 0) * len(ledger.plan.works[0].points)
    return replace(
        run,
        points=Tally(points, points + points_left),
        evals=Tally(evals, evals + sum(len(work.evals) for work in left)),
        servers=Tally(over, over + to_come),
    )


def _failure_causes(
    rows: Iterable[Mapping[str, Any]], names: Names, hide: Callable[[str], str] = str
) -> list[FailureCause]:
    """`rows` are points, evals and boots. A boot and the rows that it failed are one cause."""
    tasks: dict[tuple[str, str | None, str, str, str | None], list[str]] = {}
    for row in rows:
        status, error = str(row["status"]), row.get("error")
        if status == Status.OK:
            status, error = INVALID, row.get("invalid_reason")
        cause = (names.boot(row), row.get("node"), status, error or "", row.get("log"))
        tasks.setdefault(cause, []).extend([task_name(row)] if "cell_id" in row else [])
    return [
        FailureCause(server, node, status, hide(error), log, named)
        for (server, node, status, error, log), named in tasks.items()
    ]


def snapshot_of(results: Results) -> RunSnapshot:
    """For a folder that was written by an earlier release, or copied without its hidden files."""
    run, loads = results.run, results.all_points
    rows = [*loads, *results.evals]
    # A search counts as one point, however many steps it took.
    points = len({search_of(row) if row["search"] else row["row_id"] for row in loads})
    return RunSnapshot(
        experiment=run.experiment,
        simulated=results.simulated,
        state="stopped" if run.unfinished_points or run.unfinished_checks else "finished",
        updated_at=max(filter(None, (row["finished_at"] for row in (*rows, *results.boots))), default=None),
        points=Tally(points, points + run.unfinished_points),
        evals=Tally(len(results.evals), len(results.evals) + run.unfinished_checks),
        failures=_failure_causes(failures_among(rows, run.limits), Names(loads, results.evals, run.arms)),
    )
