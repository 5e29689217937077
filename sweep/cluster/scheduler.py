"""The run loop: places jobs, follows their boots, and decides what is tried again."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from sweep.cluster.fleet import Fleet
from sweep.cluster.placement import (
    Job,
    Node,
    Placement,
    job_for,
    job_on,
    longest_first,
    place_in_turn,
    take_turns,
)
from sweep.cluster.recorder import PART_LOST, PreparedEvals, Recorder, Watcher, measure_on, record_failure
from sweep.core.errors import Failure, Fault, OutOfMemory, Status
from sweep.model import Work
from sweep.node.actors import Cluster
from sweep.runtimes.staging import Staged, build_of
from sweep.store.files import Row
from sweep.store.ledger import Ledger
from sweep.strategy.grid import ServerKey

_TICK_S = 0.5
_FAILURES_TO_SUSPECT = 2


class Scheduler:
    def __init__(self, cluster: Cluster, ledger: Ledger, prepared: PreparedEvals, watcher: Watcher) -> None:
        self._ledger, self._prepared, self._watcher = ledger, prepared, watcher
        self._plan, self._settings = ledger.plan, ledger.plan.config.cluster
        self._fleet = Fleet(cluster, self._plan, watcher.say)
        self._queue: dict[Job, list[Work]] = {}
        self._running: dict[asyncio.Task[None], tuple[Placement, list[Work]]] = {}
        self._queue_is_stale = True
        self._known: set[str] = set()  # the servers whose saved rows have been taken up
        self._avoid: dict[str, frozenset[str]] = defaultdict(frozenset)  # the nodes that failed each server
        self._faults: Counter[str] = Counter()  # each server's infrastructure faults since its last row
        self._starts: Counter[str] = Counter()  # jobs started on each node
        self._idle_since: float | None = None
        self._suspects = Suspects()
        self._usable: list[Node] = []
        self._aside: set[Node] = set()
        self._failed_boots: dict[Node, list[tuple[Work, list[Row]]]] = defaultdict(list)

    async def run(self) -> None:
        await self._fleet.start()
        unstaged = await self._take_up_saved_rows()
        self._ledger.inform(saved=frozenset())
        self._watcher.resumed()
        self._fail(unstaged)
        try:
            while await self._review():
                self._start_what_fits()
                await self._tick()
                await self._fleet.refresh()
                self._ledger.publish()
                self._watcher.refresh()
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)

    async def _take_up_saved_rows(self) -> list[tuple[Work, Failure]]:
        """Stages and resumes each server that the strategy newly wants. Returns those that are not staged.

        It repeats, because the saved rows of one server may make the strategy want another.
        """
        unstaged, stager = [], self._fleet.stager
        while new := [work for work in self._ledger.works() if work.server.id not in self._known]:
            await self._fleet.stage_more(new)
            for work in new:
                self._known.add(work.server.id)
                nodes = filter(job_for([work], exclusive=False).can_use, self._fleet.nodes.values())
                outcomes = {node: stager.outcome(node, work.server) for node in nodes}
                staged = [node for node, outcome in outcomes.items() if isinstance(outcome, Staged)]
                builds = [build_of(work.server, stager.by_role(node, work.server)) for node in staged]
                self._ledger.resume(work, builds)
                if len(builds) < job_on(staged, [work], exclusive=False).nodes:
                    unstaged += [(work, each) for each in outcomes.values() if isinstance(each, Failure)][:1]
        return unstaged

    def _fail(self, failures: Iterable[tuple[Work, Failure]]) -> None:
        for work, failure in failures:
            record_failure(work, failure, self._ledger, self._watcher)

    async def _review(self) -> bool:
        """Brings the queue up to date, and returns whether any work is queued or running."""
        self._review_nodes()
        if self._queue_is_stale:
            wanted = (node for node in self._usable if node.gpu_types & self._plan.config.hardware.keys())
            self._ledger.inform(gpus=sum(node.units for node in wanted))
            while unstaged := await self._take_up_saved_rows():
                self._fail(unstaged)
            # The queue is made anew from what no running job holds, so no server is ever in two jobs.
            held = {work.server.id for _, works in self._running.values() for work in works}
            free = [work for work in self._ledger.works() if work.server.id not in held]
            self._queue, self._queue_is_stale = {}, False
            for works in self._ledger.strategy.turns(free) or take_turns(free, self._plan.arms):
                self._enqueue(works)
        return bool(self._queue or self._running)

    def _enqueue(self, works: list[Work]) -> None:
        """Queues a job. It avoids the nodes that failed its servers, unless no other node could run it."""
        if left := [rest for work in works if (rest := self._ledger.left(work))]:
            nodes, unstaged = self._fleet.nodes.values(), self._fleet.unstaged(left)
            job = job_on(nodes, left, self._plan.config.exclusive, unstaged)
            choosy = replace(job, avoid=job.avoid.union(*(self._avoid[work.server.id] for work in left)))
            self._queue[choosy if choosy != job and choosy.fits(self._usable) else job] = works

    def _start_what_fits(self) -> None:
        running = [placement for placement, _ in self._running.values()]
        for placement in place_in_turn(longest_first(self._queue), self._usable, running):
            works = self._queue.pop(placement.job)
            placed = {ServerKey(work.server.recipe_id, work.server.repeat) for work in works}
            self._ledger.inform(placed=self._ledger.strategy.circumstances.placed | placed)
            nodes = [self._fleet.nodes[node_id] for node_id in placement.taken]
            self._starts.update(placement.taken.keys())
            self._running[asyncio.create_task(self._run_job(placement, works, nodes))] = placement, works

    async def _tick(self) -> None:
        if self._running:
            self._idle_since = None
            ended, _ = await asyncio.wait(self._running, timeout=_TICK_S, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                del self._running[task]
                task.result()
                self._queue_is_stale = True
            return
        # Work is waiting and nothing runs, so its nodes are gone. Others may yet join.
        self._idle_since, wait_s = self._idle_since or time.monotonic(), self._settings.wait_s
        if time.monotonic() - self._idle_since > wait_s and not self._fleet.joining:
            for job, works in self._queue.items():
                message = f"No node with {job.gpus} x {job.gpu_type} was left after {wait_s:g} s."
                self._fail((work, Failure(Status.NODE_LOST, message)) for work in works)
            self._queue_is_stale = True
        await asyncio.sleep(_TICK_S)

    async def _run_job(self, placement: Placement, works: list[Work], nodes: list[Node]) -> None:
        """Boots the job's servers in turn. If it returns early, what is left goes back in the queue."""
        for work in works:
            while self._ledger.left(work):
                if set(nodes) - set(self._usable) or self._fleet.unstaged([work]) & placement.taken.keys():
                    return
                recorder = await self._boot(work, placement, nodes)
                if await self._should_move(work, recorder, placement.job, nodes):
                    return

    async def _boot(self, work: Work, placement: Placement, nodes: list[Node]) -> Recorder:
        boot, was_shared = self._fleet.boot(work.server, placement), self._sharing(nodes[0].id)
        trust = partial(self._trust, nodes)
        with Recorder(work, boot.columns, self._ledger, self._watcher, was_shared, trust) as recorder:
            await measure_on(boot, recorder, self._prepared, self._plan.timeouts)
        return recorder

    async def _should_move(self, work: Work, recorder: Recorder, job: Job, nodes: Sequence[Node]) -> bool:
        """Returns whether the job goes back in the queue after this boot, to be tried again.

        If the boot failed and is not tried again, its failure is saved in the rows that it was to measure.
        """
        failure, server = recorder.failure, work.server
        if recorder.saved:
            self._faults[server.id] = 0
        if failure is None:
            return False
        if failure.status in PART_LOST and "ready_at" in recorder.boot:
            recorder.fail_next()  # as on one node, a fresh boot serves the rest
            return False
        if failure.status.fault is Fault.INFRASTRUCTURE:
            if await self._fleet.lost(nodes) and "server_command" not in recorder.boot:
                return True  # the node was dead already, so this was no attempt
            self._faults[server.id] += 1
            busy = frozenset(node.id for node in nodes if failure.status == Status.GPU_BUSY)
            self._avoid[server.id] |= busy
            has_nodes = not busy or replace(job, avoid=job.avoid | busy).fits(self._usable)
            if has_nodes and self._faults[server.id] < self._settings.attempts:
                return True
        rows = recorder.fail_remaining()
        # Tuning looks for the edge of the memory, so going over it says nothing about the node.
        if self._plan.config.tune.boots and isinstance(failure, OutOfMemory):
            return False
        if failure.status in (Status.BOOT_FAILED, Status.BOOT_TIMEOUT) and len(nodes) == 1:
            self._suspects.failed(nodes[0], server.recipe_id)
            self._failed_boots[nodes[0]].append((work, rows))
            self._review_nodes()
        return False

    def _trust(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._suspects.booted(node)
            self._failed_boots.pop(node, None)

    def _review_nodes(self) -> None:
        """Follows the nodes that came, went, or fell under suspicion."""
        alive = list(self._fleet.nodes.values())
        resting = self._suspects.resting(alive)
        before, self._usable = self._usable, [node for node in alive if node not in resting]
        self._queue_is_stale |= self._usable != before
        known, self._aside = self._aside, self._suspects.set_aside(alive)
        for node in self._aside & self._failed_boots.keys():
            if node not in known and node in alive:
                self._watcher.say(f"Node {node.name} is set aside: servers boot elsewhere, but not there.")
            for work, rows in self._failed_boots.pop(node):
                self._ledger.forget(rows)
                self._avoid[work.server.id] |= {node.id}
            self._queue_is_stale = True

    def _sharing(self, node_id: str) -> Callable[[], bool]:
        """Returns a function that says whether another job has used the node since its previous call."""

        def look() -> tuple[int, int]:
            return sum(node_id in other.taken for other, _ in self._running.values()), self._starts[node_id]

        last = look()

        def was_shared() -> bool:
            nonlocal last
            (jobs, starts), last = last, look()
            return jobs > 1 or starts != last[1]

        return was_shared


class Suspects:
    """Keeps track of the nodes that are in doubt.

    A node is in doubt once two boots have failed on it since its last good one. A failure does not count
    if its recipe has also failed on a working node, which is another node that has booted some server.
    """

    def __init__(self) -> None:
        self._failed: dict[Node, list[str]] = defaultdict(list)  # recipe ids, since the node's last good boot
        self._failed_on: dict[str, set[Node]] = defaultdict(set)
        self._working: set[Node] = set()

    def booted(self, node: Node) -> None:
        self._working.add(node)
        self._failed.pop(node, None)

    def failed(self, node: Node, recipe_id: str) -> None:
        self._failed[node].append(recipe_id)
        self._failed_on[recipe_id].add(node)

    def resting(self, nodes: Iterable[Node]) -> set[Node]:
        """The nodes in doubt whose work one of `nodes` could do instead. They are given no more work.

        A broken node fails quickly, so it would otherwise empty the queue while the others are booting.
        """
        doubtful = set(filter(self._is_in_doubt, self._failed))
        peers = set(nodes) - doubtful
        return {
            node
            for node in doubtful
            if any(node.gpu_types <= p.gpu_types and node.gpus <= p.gpus for p in peers)
        }

    def set_aside(self, alive: Iterable[Node]) -> set[Node]:
        """The resting nodes that have a peer which is known to work. What failed on them is tried again."""
        return self.resting(self._working.intersection(alive))

    def _is_in_doubt(self, node: Node) -> bool:
        others = self._working - {node}
        unexplained = sum(others.isdisjoint(self._failed_on[recipe]) for recipe in self._failed[node])
        return unexplained >= _FAILURES_TO_SUSPECT
