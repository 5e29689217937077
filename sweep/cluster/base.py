"""What the scheduler needs of a cluster. Ray provides it, and tests provide it without Ray."""

from abc import ABC, abstractmethod

from sweep.node.actors import Actor
from sweep.node.facts import NodeFacts


class Cluster(ABC):
    @abstractmethod
    async def alive(self) -> list[NodeFacts]: ...

    @abstractmethod
    def node_actor(self, node: NodeFacts) -> Actor:
        """An actor that takes no GPU, and that is lost only with its node."""

    @abstractmethod
    def server_actor(self, node: NodeFacts, gpus: int) -> Actor: ...
