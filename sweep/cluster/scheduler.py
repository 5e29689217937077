"""The run loop: places jobs, follows their boots, and decides what is tried again."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from sweep.cluster.attempt import attempt
from sweep.cluster.fleet import Fleet
from sweep.cluster.hosts import Host, require_room
from sweep.cluster.jobs import job_for, take_turns
from sweep.cluster.placement import Job, Node, Placement, longest_first, place
from sweep.cluster.recorder import Recorder, Watcher
from sweep.cluster.suspects import Suspects
from sweep.errors import INFRASTRUCTURE, Failure, RunnerBug
from sweep.evals.exam import Exam
from sweep.plan.values import Eval, Work
from sweep.serve.bench import Assignment
from sweep.serve.staging import Staged
from sweep.store.files import Row
from sweep.store.ledger import Ledger

_TICK_S = 0.5


class Scheduler:
    def __init__(self, ledger: Ledger, exams: Mapping[Eval, Exam], watcher: Watcher) -> None:
        self._ledger, self._exams, self._watcher = ledger, exams, watcher
        self._plan, self._cluster = ledger.plan, ledger.plan.config.cluster
        self._fleet = Fleet(self._plan, watcher.say)
        self._queue: dict[Job, list[Work]] = {}
        self._running: dict[asyncio.Task[None], Placement] = {}
        self._starts: Counter[str] = Counter()  # jobs started on each node
        self._faults: Counter[str] = Counter()  # in a row, for each server
        self._idle_since: float | None = None
        self._suspects = Suspects()
        self._usable: list[Node] = []
        self._aside: set[Node] = set()
        self._failed_boots: dict[Node, list[tuple[Work, list[Row]]]] = defaultdict(list)

    async def run(self) -> None:
        await self._prepare()
        try:
            while self._queue or self._running:
                self._start_what_fits()
                await self._wait_a_moment()
                await self._fleet.refresh()
                self._review_nodes()
                self._ledger.publish()
                self._watcher.refresh()
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)

    async def _prepare(self) -> None:
        plan, fleet = self._plan, self._fleet
        hosts = await fleet.discover()
        require_room(hosts, plan)
        await fleet.stage(hosts)
        self._review_nodes()
        hopeless = []
        for work in plan.works:
            outcomes = fleet.outcomes(work)
            builds = [each.installed.build for each in outcomes if isinstance(each, Staged)]
            self._ledger.resume(work, builds)
            if len(builds) < work.server.nodes:
                hopeless.append((work, next(each for each in outcomes if isinstance(each, Failure))))
        self._watcher.resumed()
        for work, failure in hopeless:
            self._fail([work], failure)
        for works in take_turns(plan.works, plan.arms):
            self._enqueue(works)

    def _enqueue(self, works: Sequence[Work], avoid: frozenset[str] = frozenset()) -> None:
        """`avoid` is only a wish: it is dropped if no other nodes are left."""
        if left := [rest for work in works if (rest := self._ledger.left(work))]:
            job = replace(job_for(left, self._plan.config.exclusive), avoid=self._fleet.unprepared(left))
            choosy = replace(job, avoid=job.avoid | avoid)
            self._queue[choosy if avoid and self._has_nodes(choosy) else job] = left

    def _has_nodes(self, job: Job) -> bool:
        return sum(map(job.can_use, self._usable)) >= job.nodes

    def _start_what_fits(self) -> None:
        busy: dict[str, set[int]] = defaultdict(set)
        for placement in self._running.values():
            for node_id, group in placement.taken.items():
                busy[node_id].update(group)
        for placement in place(longest_first(self._queue), self._usable, busy):
            works = self._queue.pop(placement.job)
            hosts = [self._fleet.hosts[node_id] for node_id in placement.taken]
            self._starts.update(placement.taken.keys())
            self._running[asyncio.create_task(self._run_job(placement, works, hosts))] = placement

    async def _wait_a_moment(self) -> None:
        if self._running:
            self._idle_since = None
            ended, _ = await asyncio.wait(self._running, timeout=_TICK_S, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                del self._running[task]
                task.result()
            return
        # Work is waiting and nothing runs, so its nodes are gone. Others may yet join.
        self._idle_since = self._idle_since or time.monotonic()
        if time.monotonic() - self._idle_since > self._cluster.wait_s and not self._fleet.is_growing:
            for job in list(self._queue):
                message = f"No node with {job.gpus} x {job.card} was left after {self._cluster.wait_s:g} s."
                self._fail(self._queue.pop(job), Failure("node_lost", message))
        await asyncio.sleep(_TICK_S)

    async def _run_job(self, placement: Placement, works: list[Work], hosts: list[Host]) -> None:
        job = placement.job
        for work in works:
            while left := self._ledger.left(work):
                gone = any(host.node not in self._usable for host in hosts)
                if gone or self._fleet.unprepared([left]) & placement.taken.keys():
                    return self._enqueue(works, job.avoid)
                recorder = await self._boot(left, placement, hosts)
                if (avoid := await self._settle(left, recorder, job, hosts)) is not None:
                    return self._enqueue(works, avoid)
        return None

    async def _boot(self, work: Work, placement: Placement, hosts: list[Host]) -> Recorder:
        ranks = [(host, host.slot(placement.taken[host.node.id], placement.job.gpus)) for host in hosts]
        staged = self._fleet.staged(hosts[0], work.server)
        assert isinstance(staged, Staged)
        origin = {
            "node": ",".join(host.name for host in hosts),
            "gpu_ids": list(ranks[0][1].gpu_ids),
            "engine_build": staged.installed.build,
        }
        exams = {check.eval: self._exams[check.eval] for check in work.checks}
        probed = {point.id: self._ledger.probed(point) for point in work.points if point.search}
        was_shared = self._sharing(hosts[0].node.id)
        recorder = Recorder(work, origin, self._ledger, self._watcher, was_shared, lambda: self._trust(hosts))
        try:
            await attempt(Assignment(work, self._plan.timeouts, exams, probed), ranks, self._fleet, recorder)
        except asyncio.CancelledError:
            recorder.close(interrupted=True)
            raise
        recorder.close()
        return recorder

    async def _settle(
        self, work: Work, recorder: Recorder, job: Job, hosts: list[Host]
    ) -> frozenset[str] | None:
        """Returns the nodes to avoid if the job is to be placed afresh, and None if it goes on here."""
        failure, server = recorder.failure, work.server
        if recorder.saved:
            self._faults[server.id] = 0
        if failure is None:
            return None
        if failure.status == "rank_died" and "ready_at" in recorder.boot:
            recorder.fail_the_next()  # as on one node, a fresh boot serves the rest
            return None
        if failure.status in INFRASTRUCTURE:
            if await self._fleet.lost(hosts) and "server_command" not in recorder.boot:
                return job.avoid  # the node was dead already, so this was no attempt
            self._faults[server.id] += 1
            elsewhere = replace(job, avoid=job.avoid | {host.node.id for host in hosts})
            busy = failure.status == "gpu_busy"
            if self._faults[server.id] < self._cluster.attempts and (not busy or self._has_nodes(elsewhere)):
                return elsewhere.avoid if busy else job.avoid
        rows = recorder.fail_the_rest()
        if failure.status in ("boot_failed", "boot_timeout") and len(hosts) == 1:
            self._suspects.failed(hosts[0].node, server.recipe_id)
            self._failed_boots[hosts[0].node].append((work, rows))
            self._review_nodes()
        return None

    def _trust(self, hosts: list[Host]) -> None:
        for host in hosts:
            self._suspects.booted(host.node)
            self._failed_boots.pop(host.node, None)

    def _review_nodes(self) -> None:
        """Follows the nodes that came, went, or fell under suspicion."""
        alive = [host.node for host in self._fleet.hosts.values()]
        resting = self._suspects.resting(alive)
        before, self._usable = self._usable, [node for node in alive if node not in resting]
        if self._usable != before:
            queue, self._queue = self._queue, {}
            for job, works in queue.items():
                self._enqueue(works, job.avoid)
        known, self._aside = self._aside, self._suspects.set_aside(alive)
        for node in self._aside & self._failed_boots.keys():
            if node not in known and (host := self._fleet.hosts.get(node.id)):
                self._watcher.say(f"Node {host.name} is set aside: servers boot elsewhere, but not there.")
            failed = self._failed_boots.pop(node)
            self._ledger.forget(row for _, rows in failed for row in rows)
            for works in take_turns([work for work, _ in failed], self._plan.arms):
                self._enqueue(works, frozenset([node.id]))

    def _sharing(self, node_id: str) -> Callable[[], bool]:
        """Tells whether another job was on the node at any time since it was last asked."""

        def look() -> tuple[int, int]:
            return sum(node_id in other.taken for other in self._running.values()), self._starts[node_id]

        last = look()

        def was_shared() -> bool:
            nonlocal last
            (jobs, starts), last = last, look()
            return jobs > 1 or starts != last[1]

        return was_shared

    def _fail(self, works: Sequence[Work], failure: Failure) -> None:
        outcome = {"status": failure.status, "error": failure.message}
        if isinstance(failure, RunnerBug):
            outcome["log"] = "logs/runner.log"
            self._ledger.directory.append_log(outcome["log"], failure.traceback)
        for work in works:
            for row in self._ledger.fail(work, outcome):
                self._watcher.saved(row)
