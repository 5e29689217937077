"""Tells a bad node from a bad recipe."""

from collections import defaultdict
from collections.abc import Iterable

from sweep.cluster.placement import Node

_FAILURES_TO_SUSPECT = 2


class Suspects:
    """A node is set aside when servers fail to boot there, and only there, while a peer works."""

    def __init__(self) -> None:
        self._failed: dict[Node, set[str]] = defaultdict(set)  # since the node's last good boot
        self._failed_on: dict[str, set[Node]] = defaultdict(set)
        self._working: set[Node] = set()

    def booted(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._working.add(node)
            self._failed.pop(node, None)

    def failed(self, node: Node, recipe_id: str) -> None:
        self._failed[node].add(recipe_id)
        self._failed_on[recipe_id].add(node)

    def set_aside(self, alive: Iterable[Node]) -> set[Node]:
        doubtful = {
            node
            for node, recipes in self._failed.items()
            if sum(len(self._failed_on[recipe]) == 1 for recipe in recipes) >= _FAILURES_TO_SUSPECT
        }
        peers = self._working.intersection(alive) - doubtful
        return {
            node for node in doubtful if any(node.cards <= p.cards and node.gpus <= p.gpus for p in peers)
        }
