"""Keeps a large job from starving behind the small ones that would take every GPU as it comes free."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from sweep.cluster.placement import Job, Node, Placement, place


def place_in_turn(
    queue: Sequence[Job], nodes: Sequence[Node], running: Sequence[Placement]
) -> list[Placement]:
    """Like `place`, but a job may pass a waiting one only if that does not put the waiting one off for good.

    It may pass if the waiting job will still fit as soon as one running job ends. Otherwise the emptiest
    nodes are kept for the waiting job, and later jobs get only the others.
    """
    placements: list[Placement] = []
    for gpu_type in dict.fromkeys(job.gpu_type for job in queue):
        jobs = [job for job in queue if job.gpu_type == gpu_type]
        placements += _place_one_type(jobs, nodes, [*running, *placements])
    return placements


def _place_one_type(queue: list[Job], nodes: Sequence[Node], running: list[Placement]) -> list[Placement]:
    placements = place(queue, nodes, _busy(running))
    placed = {placement.job for placement in placements}
    waiting = next((job for job in queue if job not in placed and job.fits(nodes)), None)
    if waiting is None:
        return placements
    position = queue.index(waiting)
    ahead = placements[: len(placed.intersection(queue[:position]))]
    if ahead == placements:
        return placements
    everything = [*running, *placements]
    for ending in (*running, *ahead):
        if place([waiting], nodes, _busy(other for other in everything if other is not ending)):
            return placements
    busy = _busy([*running, *ahead])
    choices = (
        sorted(pool, key=lambda node: len(busy[node.id]))[: waiting.nodes] for pool in waiting.pools(nodes)
    )
    for node in min(choices, key=lambda chosen: sum(len(busy[node.id]) for node in chosen)):
        busy[node.id] = set(range(node.units))
    return ahead + place(queue[position + 1 :], nodes, busy)


def _busy(placements: Iterable[Placement]) -> dict[str, set[int]]:
    busy: dict[str, set[int]] = defaultdict(set)
    for placement in placements:
        for node_id, group in placement.taken.items():
            busy[node_id].update(group)
    return busy
