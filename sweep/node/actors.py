"""An actor is a process on a node of a cluster, in which the driver runs functions and keeps objects."""

import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Generator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from threading import Thread
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

from sweep.node.facts import NodeFacts

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T", bound=AbstractContextManager[Any, Any])

_kept: dict[str, Any] = {}  # the objects of the actors that run in this process


class Actor(ABC):
    """Its methods raise Failure if the function does, if the function has a bug, or if the actor is lost."""

    node = "this machine"  # the name by which its errors call its node
    environ: Mapping[str, str]  # pass this as an argument, and the function gets its node's environment

    @abstractmethod
    async def run(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R: ...

    @abstractmethod
    def stream(self, function: Callable[..., Generator[Any, None, Any]], *args: Any) -> AsyncIterator[Any]:
        """Yields all that a generator yields, and then what it returns."""

    @abstractmethod
    def kill(self) -> None: ...

    async def answer(self) -> None:  # noqa: B027 - an actor in this process always does
        """Returns once the actor is running, and fails once it is known to be lost."""

    async def create(self, kind: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> "Remote[T]":
        """Makes an object that lives as long as the actor."""
        return Remote(self, await self.run(_create, kind, *args, **kwargs))


@dataclass(frozen=True)
class Remote(Generic[T]):
    """An object inside an actor, as in `await worker.call(Worker.poll)`."""

    actor: Actor
    key: str

    async def call(self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        return cast(R, await self.actor.run(_call, self.key, method, *args, **kwargs))


class InProcess(Actor):
    """The driver's own process, which measures a server that is already running."""

    environ = os.environ

    def __init__(self) -> None:
        self._objects = ExitStack()

    async def run(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        return function(*args, **kwargs)

    async def stream(
        self, function: Callable[..., Generator[Any, None, Any]], *args: Any
    ) -> AsyncIterator[Any]:
        for item in with_result(function(*args)):
            yield item

    async def create(self, kind: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Remote[T]:
        remote = await super().create(kind, *args, **kwargs)
        self._objects.callback(_kept.pop, remote.key)
        self._objects.push(_kept[remote.key])
        return remote

    def kill(self) -> None:
        self._objects.close()


def in_daemon_thread(function: Callable[[], R]) -> Future[R]:
    """For a call that may never return. Unlike a thread pool's, its thread does not hold up an exit."""
    future = Future[R]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def with_result(steps: Generator[Any, None, Any]) -> Generator[Any, Any, None]:
    """It does not use `yield from`, which would pass on the values that Ray resumes a generator with."""
    try:
        while True:
            yield next(steps)
    except StopIteration as end:
        yield end.value


def _create(kind: Callable[..., object], *args: Any, **kwargs: Any) -> str:
    _kept[key := uuid.uuid4().hex] = kind(*args, **kwargs)
    return key


def _call(key: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return method(_kept[key], *args, **kwargs)


class Cluster(ABC):
    @abstractmethod
    async def alive(self) -> list[NodeFacts]: ...

    @abstractmethod
    def node_actor(self, node: NodeFacts) -> Actor:
        """An actor that takes no GPU, and that is lost only with its node."""

    @abstractmethod
    def server_actor(self, node: NodeFacts, gpus: int) -> Actor: ...
