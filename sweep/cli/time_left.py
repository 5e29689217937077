"""Estimates the time that a run has left, from the boots, points and evals that have finished."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from sweep.cluster.jobs import point_seconds, take_turns
from sweep.plan.plan import Plan
from sweep.plan.values import PlannedEval, Point, Server, Work
from sweep.strategy.grid import Rows
from sweep.strategy.search import next_concurrency, outcomes


@dataclass(frozen=True)
class Task:
    """A boot, a point or an eval. Tasks of one kind are taken to last in proportion to their size."""

    kind: tuple[str | None, ...]  # from the general to the particular
    size: float = 1


def boot_task(server: Server) -> Task:
    return Task(("boot", server.model, server.engine, server.hardware, server.recipe_id))


def point_task(point: Point) -> Task:
    """For a search, this is one of its steps."""
    if point.search:
        return Task(("search", point.series_id))
    return Task(("point", point.server.hardware, point.series_id, point.cell_id), point_seconds(point))


def eval_task(planned: PlannedEval) -> Task:
    return Task(("eval", planned.eval.name, planned.server.hardware))


class TimeLeft:
    def __init__(self, plan: Plan) -> None:
        self._learned: dict[tuple[str | None, ...], tuple[float, float]] = {}  # kind -> seconds, size
        self._gpus: Counter[str | None] = Counter()  # the most that were in use at once, by GPU type
        # Servers in one of these groups run one after another.
        self._groups = [[work.server for work in works] for works in take_turns(plan.works, plan.arms)]

    def learn(self, task: Task, seconds: float) -> None:
        for length in range(1, len(task.kind) + 1):
            total, size = self._learned.get(task.kind[:length], (0, 0))
            self._learned[task.kind[:length]] = total + max(seconds, 0), size + task.size

    def saw_running(self, servers: Iterable[Server]) -> None:
        in_use: Counter[str | None] = Counter()
        for server in servers:
            in_use[server.hardware] += server.gpus or 0
        self._gpus |= in_use

    def estimate(
        self, tasks: Mapping[str, Sequence[Task]], spent: Mapping[str, float]
    ) -> tuple[float | None, float | None]:
        """Returns the seconds left, and the seconds until every running task is overdue.

        `tasks` holds each server's unfinished tasks in order. `spent` holds, for each running server, the
        seconds that its first task has taken so far. Both results are None while too little has finished.
        """
        seconds, due = {}, []
        for server_id, its_tasks in tasks.items():
            expected = [each for task in its_tasks if (each := self._expect(task)) is not None]
            if len(expected) < len(its_tasks):
                return None, None
            if server_id in spent:
                expected[0] = max(expected[0] - spent[server_id], 0)
                due.append(expected[0])
            seconds[server_id] = sum(expected)
        return max(self._bounds(seconds), default=0), max(due, default=None)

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

    def _expect(self, task: Task) -> float | None:
        """Goes by the finished tasks that are most like this one."""
        for length in range(len(task.kind), 0, -1):
            seconds, size = self._learned.get(task.kind[:length], (0, 0))
            if size:
                return task.size * seconds / size
        # Evals come last on a server, so until one has finished, a typical boot stands in for it.
        return self._expect(Task(("boot",))) if task.kind[0] == "eval" else None


def tasks_of(work: Work, rows: Rows) -> list[Task]:
    """The finished `rows` tell how far each search has come."""
    points = [[point_task(point)] * _rows_left(point, outcomes(point, rows)) for point in work.points]
    return [*chain.from_iterable(points), *map(eval_task, work.evals)]


def _rows_left(point: Point, passed: Mapping[int, bool]) -> int:
    """Plays a search to its end, as if it passed and failed by turns."""
    imagined = dict(passed)
    while point.search and (concurrency := next_concurrency(point.search, imagined)):
        imagined[concurrency] = len(imagined) % 2 == 0
    return max(len(imagined) - len(passed), 1)
