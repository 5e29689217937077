"""One boot, on one node or several, seen from the driver."""

import asyncio
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from sweep.cluster.fleet import Fleet, on_node
from sweep.cluster.hosts import Host
from sweep.cluster.ray_errors import as_failure
from sweep.cluster.recorder import Recorder
from sweep.cluster.remote import ServerActor
from sweep.engines.base import Rendezvous
from sweep.errors import Failure, RunnerBug
from sweep.serve.bench import Assignment
from sweep.serve.events import Failed, Graded, Logged, Measured
from sweep.serve.node import Slot

_ACTOR_START_S = 60
_SECOND_THOUGHTS_S = 1


async def attempt(
    assignment: Assignment, ranks: Sequence[tuple[Host, Slot]], fleet: Fleet, recorder: Recorder
) -> None:
    """All ranks start or none does, and the loss of one stops all. Nothing of them is left on return."""
    actors = [
        ServerActor.options(  # type: ignore[attr-defined]
            scheduling_strategy=on_node(host.member.ray_id),
            num_gpus=min(len(slot.gpu_ids), host.member.ray_gpus),  # so that others on the cluster keep off
        ).remote()
        for host, slot in ranks
    ]
    hosts = [host for host, _ in ranks]
    claimed = False
    try:
        port = await _claim(actors, assignment, ranks, fleet)
        claimed = True
        meetings = [Rendezvous(rank, len(ranks), ranks[0][1].address, port + 1) for rank in range(len(ranks))]
        await _follow(actors, meetings if len(ranks) > 1 else [None], hosts, fleet, recorder)
    except Failure as failure:
        recorder.take(Failed(failure.status, failure.message))
    except RayError as error:
        lost = as_failure(error, _names(hosts), "running the server")
        recorder.take(Failed(lost.status, lost.message))
        if isinstance(lost, RunnerBug):
            recorder.take(Logged(f"\n{lost.traceback}\n"))
    finally:
        for actor in actors:
            ray.kill(actor)
        wait_s = assignment.timeouts.stop_s + 20
        await asyncio.gather(
            *(fleet.wait_until_released(host, slot, wait_s) for host, slot in ranks if claimed)
        )


async def _claim(
    actors: Sequence[Any], assignment: Assignment, ranks: Sequence[tuple[Host, Slot]], fleet: Fleet
) -> int:
    """Returns the first rank's port."""
    wait_s = assignment.timeouts.drain_s + _ACTOR_START_S
    try:
        await asyncio.wait_for(asyncio.gather(*(actor.started.remote() for actor in actors)), wait_s)
    except TimeoutError:
        raise Failure("gpu_busy", f"Ray had no free GPUs on {ranks[0][0].name} for {wait_s:g} s.") from None
    server = assignment.work.server
    claims = await asyncio.gather(
        *(
            actor.claim.remote(assignment, slot, fleet.staged(host, server), fleet.cache)
            for actor, (host, slot) in zip(actors, ranks, strict=True)
        )
    )
    for claim in claims:
        if isinstance(claim, Failure):
            raise claim
    return int(claims[0])


async def _follow(
    actors: Sequence[Any],
    meetings: Sequence[Rendezvous | None],
    hosts: Sequence[Host],
    fleet: Fleet,
    recorder: Recorder,
) -> None:
    async def listen(rank: int) -> Failed | None:
        async for reference in actors[rank].run.remote(meetings[rank]):
            if isinstance(event := await reference, Failed):
                return event
            if isinstance(event, Measured | Graded) and event.row["status"] == "server_died":
                await _rule_out_a_shutdown(hosts, fleet)
            recorder.take(event, rank)
        return None

    listeners = [asyncio.create_task(listen(rank)) for rank in range(len(actors))]
    try:
        ended, _ = await asyncio.wait(listeners, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for listener in listeners:
            listener.cancel()
    for failure in filter(None, [listener.result() for listener in listeners if listener in ended]):
        await _rule_out_a_shutdown(hosts, fleet)
        recorder.take(failure)


async def _rule_out_a_shutdown(hosts: Sequence[Host], fleet: Fleet) -> None:
    """When a job or a node is ended, its server may be the first to go. The recipe is not to blame."""
    await asyncio.sleep(_SECOND_THOUGHTS_S)
    if lost := await fleet.lost(hosts):
        raise Failure("node_lost", f"{_names(lost)} went down, and the server with it.")


def _names(hosts: Sequence[Host]) -> str:
    return ", ".join(host.name for host in hosts)
