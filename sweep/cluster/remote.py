"""What runs on the nodes: thin wrappers around sweep.serve."""

import os
from collections.abc import Iterator, Sequence

import psutil
import ray

from sweep.cluster.ray_settings import REAL_HOME
from sweep.engines.base import Rendezvous
from sweep.errors import Failure
from sweep.plan.values import Server
from sweep.serve.bench import Assignment
from sweep.serve.boot import Boot
from sweep.serve.claim import wait_until_released
from sweep.serve.events import Event
from sweep.serve.node import Machine, Slot, inspect_machine
from sweep.serve.staging import Staged, stage, staging_key


def node_environ() -> dict[str, str]:
    """The environment that the node was started in. Ray changes a worker's: OMP_NUM_THREADS, visible GPUs."""
    raylet = next(parent for parent in psutil.Process().parents() if parent.name() == "raylet")
    environ = {name: value for name, value in raylet.environ().items() if not name.startswith("RAY_")}
    if home := environ.pop(REAL_HOME, None):
        environ["HOME"] = os.environ["HOME"] = home
    return environ


@ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=2)
class Steward:
    """Looks a node over and stages it. It takes no GPU, and lasts as long as the node."""

    @ray.method(max_task_retries=-1)
    def answer(self) -> None:
        """Returns if the node is alive, and fails once Ray has found that it is not."""

    def inspect(self) -> Machine:
        return inspect_machine(node_environ())

    def stage(self, servers: Sequence[Server]) -> Iterator[str | tuple[str, Staged | Failure]]:
        """Yields lines of progress, and the outcome for each server."""
        for server in servers:
            try:
                yield staging_key(server), (yield from stage(server, node_environ()))
            except Failure as failure:
                yield staging_key(server), failure

    def wait_until_released(self, slot: Slot, wait_s: float) -> bool:
        return wait_until_released(slot, wait_s)


@ray.remote(num_cpus=0)
class ServerActor:
    """Holds one server's GPUs on one node, for one boot."""

    def started(self) -> None:
        """Returns once Ray has given this actor its GPUs."""

    def claim(self, assignment: Assignment, slot: Slot, staged: Staged) -> int | Failure:
        try:
            self._boot = Boot(assignment, slot, staged, node_environ())
        except Failure as failure:
            return failure
        return self._boot.port

    def run(self, meeting: Rendezvous | None) -> Iterator[Event]:
        yield from self._boot.run(meeting)
