"""Decides which of a deployment's workers share a node. It depends on the plan alone, not on the cluster."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Spot:
    """Some GPUs on one of a deployment's nodes. Both are counted from 0 within the deployment."""

    node: int
    gpus: range


def aligned_groups(size: int, gpus: int) -> list[range]:
    """Where `size` of a node's GPUs may lie. Four are 0-3 or 4-7 but never 2-5, which follows their links."""
    step = 1 << (size - 1).bit_length()
    return [range(first, first + size) for first in range(0, gpus - size + 1, step)]


def pack(sizes: Sequence[int], gpus_per_node: int) -> list[list[Spot]]:
    """For each worker's number of GPUs, the spot of each of its ranks. The widest are placed first."""
    spots: list[list[Spot]] = [[] for _ in sizes]
    used: list[set[int]] = []  # on each node
    for worker in sorted(range(len(sizes)), key=lambda worker: -sizes[worker]):
        size = min(sizes[worker], gpus_per_node)
        if not size:  # workers on CPUs share one node
            spots[worker].append(Spot(0, range(0)))
            continue
        groups = aligned_groups(size, gpus_per_node)
        for _ in range(-(-sizes[worker] // size)):
            free = (Spot(n, group) for n, own in enumerate(used) for group in groups if own.isdisjoint(group))
            if (spot := next(free, None)) is None:
                spot = Spot(len(used), groups[0])
                used.append(set())
            used[spot.node].update(spot.gpus)
            spots[worker].append(spot)
    return spots
