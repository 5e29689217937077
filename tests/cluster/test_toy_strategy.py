"""A new strategy is one class, and the code around it needs no edit."""

from dataclasses import replace

from sweep.model import Work
from sweep.strategy.grid import GridStrategy
from tests.serve.booting import quickstart, schedule


class ClimbThenConfirm(GridStrategy):
    """Climbs a curve until it has served 4 users, and then boots the server again to confirm the top."""

    def works(self, rows):
        [work] = self.plan.works
        top = self.points(work, rows)[-1]
        server = replace(work.server, repeat=1)
        return [work, Work(server, (replace(top, server=server),))] if top.id in rows else [work]

    def points(self, work, rows):
        for count, point in enumerate(work.points, 1):
            if point.id not in rows or rows[point.id]["max_concurrent_requests"] >= 4:
                return work.points[:count]
        return work.points


def test_a_toy_strategy_chooses_points_and_servers_and_resumes(tmp_path):
    plan = quickstart(tmp_path, "concurrency=1..64")
    for _ in range(2):
        results = schedule(plan, strategy=ClimbThenConfirm(plan))
        assert [(row["concurrency"], row["repeat"]) for row in results.points] == [
            (1, 0),
            (2, 0),
            (4, 0),
            (4, 1),
        ]
        assert (len(results.boots), results.run.unfinished_points) == (2, 0)
