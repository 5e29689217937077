"""What runs on the nodes: thin wrappers around sweep.serve."""

import os
from collections.abc import Iterator, Sequence

import psutil
import ray

from sweep.cluster.ray_settings import REAL_HOME
from sweep.engines.base import Rendezvous
from sweep.errors import Failure
from sweep.paths import CACHE_VARIABLE
from sweep.plan.values import Server
from sweep.serve.bench import Assignment
from sweep.serve.boot import Boot
from sweep.serve.claim import wait_until_released
from sweep.serve.events import Event
from sweep.serve.findings import Finding
from sweep.serve.needs import Pins
from sweep.serve.node import Machine, Slot, inspect_machine
from sweep.serve.readiness import check_commands, check_node
from sweep.serve.staging import Staged, stage


def node_environ(cache: str | None = None) -> dict[str, str]:
    """The environment that the node was started in. Ray changes a worker's: OMP_NUM_THREADS, visible GPUs."""
    raylet = next(parent for parent in psutil.Process().parents() if parent.name() == "raylet")
    environ = {name: value for name, value in raylet.environ().items() if not name.startswith("RAY_")}
    if home := environ.pop(REAL_HOME, None):
        environ["HOME"] = os.environ["HOME"] = home
    return environ | ({CACHE_VARIABLE: cache} if cache else {})


@ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=2)
class Steward:
    """Looks a node over and stages it. It takes no GPU, and lasts as long as the node."""

    def __init__(self, cache: str | None) -> None:
        self._cache = cache

    @ray.method(max_task_retries=-1)
    def answer(self) -> None:
        """Returns if the node is alive, and fails once Ray has found that it is not."""

    def check(self, servers: Sequence[Server], pins: Pins) -> dict[str, list[Finding]]:
        return check_node(servers, node_environ(self._cache), pins)

    def check_commands(self, servers: Sequence[Server], pins: Pins) -> list[Finding]:
        return list(check_commands(servers, node_environ(self._cache), pins))

    def inspect(self) -> Machine:
        return inspect_machine(node_environ())

    def stage(self, server: Server, pins: Pins) -> Iterator[str | Pins | Staged | Failure]:
        """Yields what `stage` does, and then the outcome."""
        steps = stage(server, node_environ(self._cache), pins)
        try:
            # Not `yield from`, which would pass on the values that Ray resumes a generator with.
            while True:
                yield next(steps)
        except StopIteration as end:
            yield end.value
        except Failure as failure:
            yield failure

    def wait_until_released(self, slot: Slot, wait_s: float) -> bool:
        return wait_until_released(slot, wait_s)


@ray.remote(num_cpus=0)
class ServerActor:
    """Holds one server's GPUs on one node, for one boot."""

    def started(self) -> None:
        """Returns once Ray has given this actor its GPUs."""

    def claim(self, assignment: Assignment, slot: Slot, staged: Staged, cache: str | None) -> int | Failure:
        try:
            self._boot = Boot(assignment, slot, staged, node_environ(cache))
        except Failure as failure:
            return failure
        return self._boot.port

    def run(self, meeting: Rendezvous | None) -> Iterator[Event]:
        for event in self._boot.run(meeting):  # noqa: UP028
            yield event
