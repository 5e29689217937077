"""Says in our own words what an error from Ray means."""

from ray.exceptions import ActorDiedError, RayError, RayTaskError

from sweep.errors import Failure, RunnerBug


def as_failure(error: RayError, node: str, doing: str) -> Failure:
    """An exception inside our own code is our bug, and says nothing about the node."""
    if isinstance(error, RayTaskError):
        return RunnerBug(f"{doing} on {node}", error.cause, error.traceback_str)
    if isinstance(error, ActorDiedError) and error.actor_init_failed:
        return RunnerBug(f"starting on {node}", error, str(error))
    return Failure(
        "node_lost",
        f"The runner's process on {node} was lost while {doing}. Either the node went down or lost its "
        "network, or something killed the process, such as the kernel when memory ran out.",
    )
