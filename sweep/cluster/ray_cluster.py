"""Nodes and actors, as Ray provides them."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import psutil
import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sweep.cluster.ray_settings import REAL_HOME
from sweep.core.errors import Failure, RunnerBug, Status, UsageError
from sweep.core.files import CACHE_VARIABLE, absolute
from sweep.core.user_code import UserFile, loaded_files
from sweep.node.actors import Actor, Cluster, P, R, in_daemon_thread, with_result
from sweep.node.facts import NodeFacts

_THREADS = 32  # a node's actor waits for all of the node's slots at once


class RayCluster(Cluster):
    async def alive(self) -> list[NodeFacts]:
        """Ray never answers once its head is gone, so it is asked in a thread that a stop can abandon."""
        return [
            NodeFacts(
                node["NodeID"],
                name=node["NodeManagerAddress"],
                address=node["NodeManagerAddress"],
                declared_gpus=int(node["Resources"].get("GPU", 0)),
                declared_type=node.get("Labels", {}).get("ray.io/accelerator-type", ""),
                nvlink_domain=node.get("Labels", {}).get("ray.io/gpu-domain", ""),
            )
            for node in await asyncio.wrap_future(in_daemon_thread(ray.nodes))
            if node["Alive"]
        ]

    def node_actor(self, node: NodeFacts) -> Actor:
        return _RayActor(NodeActor, node, gpus=0)

    def server_actor(self, node: NodeFacts, gpus: int) -> Actor:
        return _RayActor(ServerActor, node, min(gpus, node.declared_gpus))  # so that other Ray jobs keep off


class _Runner:
    def __init__(self, user_files: Sequence[UserFile]) -> None:
        self._failure: Failure | None = None
        try:
            for file in user_files:
                file.load()
        except UsageError as error:  # the node lacks a package, say. Raised here, it would reach us as text.
            self._failure = Failure(Status.SETUP_FAILED, str(error))

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._failure:
            raise self._failure
        return function(*args, **kwargs)

    def stream(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Iterator[Any]:
        yield from with_result(function(*args))


@ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=2)
class NodeActor(_Runner):
    """Inspects and stages its node. It takes no GPU, and lasts as long as the node."""


@ray.remote(num_cpus=0)
class ServerActor(_Runner):
    """Holds one deployment's GPUs on one node, for one boot."""


class _RayActor(Actor):
    def __init__(self, kind: Any, node: NodeFacts, gpus: int) -> None:
        # Ray does not pack, so we name the node. If that node is dead, calls fail rather than wait.
        here = NodeAffinitySchedulingStrategy(node.id, soft=False)
        options = {"scheduling_strategy": here, "num_gpus": gpus, "max_concurrency": _THREADS}
        self._handle, self.node = kind.options(**options).remote(loaded_files()), node.name
        self.environ = cast(Mapping[str, str], _NodeEnviron())

    async def run(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        with self._translated_errors():
            return cast(R, await self._handle.run.remote(function, args, kwargs))

    async def stream(
        self, function: Callable[..., Generator[Any, None, Any]], *args: Any
    ) -> AsyncIterator[Any]:
        with self._translated_errors():
            async for reference in self._handle.stream.remote(function, args):
                yield await reference

    async def answer(self) -> None:
        """A node's actor is restarted without limit, so this fails only when the node itself is dead."""
        with self._translated_errors():
            await self._handle.run.options(max_task_retries=-1).remote(bool, (), {})

    def kill(self) -> None:
        ray.kill(self._handle)

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        """An exception inside our own code is our bug, and says nothing about the node."""
        try:
            yield
        except RayTaskError as error:
            is_ours = isinstance(error.cause, Failure)
            raise error.cause if is_ours else RunnerBug(self.node, error.cause, str(error)) from None
        except RayError as error:
            if isinstance(error, ActorDiedError) and error.actor_init_failed:
                raise RunnerBug(self.node, error, str(error)) from None
            raise Failure(
                Status.NODE_LOST,
                f"The runner's process on {self.node} was lost. Either the node went down or lost its "
                "network, or something killed the process, as the kernel does when memory runs out.",
            ) from None


class _NodeEnviron:
    """Turns into a node's environment as it is unpickled there, so that its secrets stay on the node."""

    def __reduce__(self) -> tuple[Callable[[str | None], dict[str, str]], tuple[str | None]]:
        cache = os.environ.get(CACHE_VARIABLE)
        return _node_environ, (cache and str(absolute(cache)),)


def _node_environ(cache: str | None) -> dict[str, str]:
    """The environment that the node was started in. Ray changes an actor's: OMP_NUM_THREADS, visible GPUs."""
    try:
        started_in = next(each for each in psutil.Process().parents() if each.name() == "raylet").environ()
    except (StopIteration, psutil.NoSuchProcess):
        os._exit(1)  # its node has just died; Ray would end this actor too, and an error would blame our code
    environ = {name: value for name, value in started_in.items() if not name.startswith("RAY_")}
    if home := environ.pop(REAL_HOME, None):
        environ["HOME"] = os.environ["HOME"] = home
    return environ | ({CACHE_VARIABLE: cache} if cache else {})
