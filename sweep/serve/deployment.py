"""A deployment is whatever answers a point's requests: the workers that we boot, or someone's endpoint."""

from abc import abstractmethod
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from sweep.core.errors import Failure
from sweep.core.target import Target
from sweep.model import Server
from sweep.node.actors import Actor
from sweep.node.process import CpuReading
from sweep.runtimes.base import Launch
from sweep.runtimes.staging import Staged

T = TypeVar("T")


@dataclass(frozen=True)
class WorkerApi:
    """Where one worker answers for itself, about its health, its counters and its cache."""

    name: str
    server: Server
    target: Target
    gpu_ids: tuple[str, ...] = ()  # its real GPUs, if all of them are on the measuring node
    rank: int = 0  # some workers that span nodes answer on each of them, under one name

    @property
    def label(self) -> str:
        return f"{self.name}.rank{self.rank}" if self.rank else self.name


@dataclass(frozen=True)
class Front:
    """Where a deployment takes requests, and what a client on its node can use."""

    target: Target
    engine: str | None
    staged: Staged
    client_launch: Launch  # how an engine's own load generator starts there, and on which CPUs
    gpu_ids: tuple[str, ...] = ()  # the real GPUs that it uses on that node
    workers: tuple[WorkerApi, ...] = ()  # an endpoint has none


class Observer(Protocol):
    def log(self, text: str, part: str) -> None:
        """`part` is the name of a part's log, such as `decode1.rank1`. It is empty for a lone server's."""

    def blame(self, part: str) -> None:
        """This part's log is the one that explains the boot's failure."""

    def describe(self, columns: dict[str, Any]) -> None:
        """These columns hold for every row of the boot from here on."""


class Deployment(AbstractAsyncContextManager["Deployment"]):
    """The driver's handle on a server, which stops when its `async with` block ends.

    Its methods raise Failure when the deployment cannot go on.
    """

    actor: Actor  # on the node from which the deployment is measured
    columns: dict[str, Any]  # what is known of it before it starts
    can_restart = False

    @abstractmethod
    async def start(self, observer: Observer) -> Front:
        """Returns without waiting for the boot, so that prompts can be prepared meanwhile."""

    @abstractmethod
    async def ready(self) -> int | None:
        """Waits until load can be sent, and returns the context length if it is known."""

    @abstractmethod
    async def diagnose(self) -> Failure | None:
        """Called after requests have failed. Says why the deployment has stopped serving, if it has."""

    async def read_cpus(self) -> list[CpuReading]:
        """A reading for each of its processes that we started."""
        return []

    async def traces(self) -> dict[str, bytes]:
        """The files that the workers' profilers have written, by name."""
        return {}

    async def while_up(self, step: Coroutine[Any, Any, T]) -> T:
        """Runs a step, and cuts it short if a part of the deployment is lost."""
        return await step
