"""Decides whether failed boots are the fault of their node or of their recipe."""

from collections import defaultdict
from collections.abc import Iterable

from sweep.cluster.placement import Node

_FAILURES_TO_SUSPECT = 2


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
