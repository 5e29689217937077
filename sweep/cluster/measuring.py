"""Takes one deployment from its start to its stop, and measures whatever the strategy wants on it."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sweep.analysis.validity import Flaw
from sweep.cluster.recorder import Recorder
from sweep.core.errors import Failure, Status
from sweep.evals import Question
from sweep.measure.measurer import Measurer, Result
from sweep.model import Point, Timeouts, Work
from sweep.node.actors import Remote
from sweep.node.cpu_wait import cpu_wait
from sweep.serve.deployment import Deployment

PreparedEvals = Mapping[str, Sequence[Question]]  # by the eval's name
PART_LOST = (Status.RANK_DIED, Status.WORKER_DIED, Status.ROUTER_DIED)


async def measure_on(
    deployment: Deployment, recorder: Recorder, prepared: PreparedEvals, timeouts: Timeouts
) -> None:
    """A failure of the deployment is left in the recorder. Nothing of the deployment runs on return."""
    async with deployment:
        try:
            await _measure_all(deployment, recorder, prepared, timeouts)
        except Failure as failure:
            recorder.fail(failure)


async def _measure_all(
    deployment: Deployment, recorder: Recorder, prepared: PreparedEvals, timeouts: Timeouts
) -> None:
    actor, work = deployment.actor, recorder.left()
    measurer = await actor.create(Measurer, await deployment.start(recorder), timeouts, actor.environ)
    prompts = asyncio.create_task(measurer.call(Measurer.prepare, work.points if work else ()))
    try:
        context = await deployment.while_up(deployment.ready())
        await prompts
    finally:
        prompts.cancel()
        await asyncio.gather(prompts, return_exceptions=True)
    while work := recorder.left():
        result = await deployment.while_up(_measure_next(deployment, measurer, work, prepared, context))
        recorder.save(result)
        is_lost = result.row["status"] in (Status.SERVER_DIED, Status.STALLED, *PART_LOST)
        if deployment.can_restart and (is_lost or result.needs_fresh_boot):
            return  # a fresh boot serves the rest


async def _measure_next(
    deployment: Deployment,
    measurer: Remote[Measurer],
    work: Work,
    prepared: PreparedEvals,
    context: int | None,
) -> Result:
    try:
        if work.points:
            result = await _measure_point(deployment, measurer, work.points[0], context)
        else:
            planned = work.evals[0]
            result = await measurer.call(Measurer.evaluate, planned, prepared[planned.eval.name], context)
    except Failure as failure:
        if not deployment.can_restart or failure.status in (Status.NODE_LOST, Status.RUNNER_ERROR):
            raise
        # The test request failed. Our own server has just said that it is ready, so it cannot be absent.
        status = Status.PROBE_FAILED if failure.status == Status.UNREACHABLE else failure.status
        raise await deployment.diagnose() or Failure(status, failure.message) from None
    troubled = result.row.get("failed") or result.row["status"] not in (Status.OK, Status.CHECK_FAILED)
    if troubled and (death := await deployment.diagnose()):
        return replace(result, row=result.row | {"status": death.status, "error": death.message})
    if result.row.get("profiled") and result.row["status"] == Status.OK:
        if traces := await deployment.traces():
            return replace(result, traces=traces)
        outcome = {
            "status": Status.PROFILE_FAILED,
            "error": "The profiler wrote no trace. See the server's log.",
        }
        return replace(result, row=result.row | outcome)
    return result


async def _measure_point(
    deployment: Deployment, measurer: Remote[Measurer], point: Point, context: int | None
) -> Result:
    """Also finds whether other programs kept the server from its CPUs, on any of its nodes."""
    before = await deployment.read_cpus()
    result = await measurer.call(Measurer.measure, point, context)
    waits = list(filter(None, map(cpu_wait, before, await deployment.read_cpus())))
    if not waits:
        return result
    # An engine's own client has ended by now, so its core would pass for another program's.
    unseen_cores = 0 if point.load.loadgen == "builtin" else 1
    waits = [wait._replace(other_cores=wait.other_cores - unseen_cores) for wait in waits]
    flaws = list(result.flaws)
    if starved := max((wait for wait in waits if wait.is_starved), default=None):
        reason = (
            f"The server waited for a CPU {starved.share:.0%} of the time, while other programs used "
            f"{starved.other_cores:.1f} of its cores."
        )
        flaws.append(Flaw(reason, may_pass=True))
    return replace(result, row=result.row | {"cpu_wait_fraction": max(waits).share}, flaws=flaws)
