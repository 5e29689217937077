"""Groups servers into jobs."""

from collections import defaultdict
from collections.abc import Sequence

from sweep.cluster.durations import Durations
from sweep.cluster.placement import Job
from sweep.model import Server, Work
from sweep.model.parts import parts_of


def job_for(works: Sequence[Work], exclusive: bool) -> Job:
    """It has room for each of its servers. Those differ in size only if an arm adds context parallelism."""
    server, sizes = works[0].server, defaultdict[int, int](int)
    for part in (part for work in works for part in parts_of(work.server)):
        sizes[part.spot.node] = max(sizes[part.spot.node], part.spot.gpus.stop)
    return Job(
        id=server.id,
        gpu_type=str(server.hardware),
        gpus=max(sizes.values()),
        seconds=sum(map(Durations().work_seconds, works)),  # it only orders the queue, so a guess will do
        nodes=len(sizes),
        exclusive=exclusive,
        uneven=tuple(sizes[node] for node in sorted(sizes)) if len(set(sizes.values())) > 1 else (),
    )


def take_turns(works: Sequence[Work], arms: Sequence[str]) -> list[list[Work]]:
    """Groups servers into jobs. The servers of one job run one after another on the same GPUs.

    Servers whose arms are compared form one job, so that a difference between GPUs cannot look like one
    between arms. Their repeats alternate in the order ABBA, which cancels a slow drift. Every other server
    is a job of its own.
    """
    # For each recipe, the recipes that it is compared with, directly or by way of another.
    compared = {work.server.recipe_id: frozenset([work.server.recipe_id]) for work in works}
    first_in_cell: dict[str, Server] = {}
    for work in works:
        for point in work.points:
            other = first_in_cell.setdefault(point.cell_id, work.server)
            merged = compared[work.server.recipe_id] | compared[other.recipe_id]
            compared |= dict.fromkeys(merged, merged)
    groups = defaultdict(list)
    for work in works:
        groups[compared[work.server.recipe_id]].append(work)

    def turn(work: Work) -> tuple[int, int]:
        repeat, arm = work.server.repeat, arms.index(work.first.arms[0])
        return repeat, -arm if repeat % 2 else arm

    jobs = []
    for recipes, group in groups.items():
        jobs += [sorted(group, key=turn)] if len(recipes) > 1 else [[work] for work in group]
    return jobs
