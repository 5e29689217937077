"""The time that a run has left: the durations of its unfinished tasks, spread over its GPUs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from sweep.cluster.durations import Durations, Task
from sweep.cluster.placement import take_turns
from sweep.model import Server
from sweep.plan.plan import Plan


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
