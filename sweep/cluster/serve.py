"""Boots one server as a sweep would, and keeps it up. Nothing is measured, and nothing is saved."""

from collections.abc import Callable

from sweep.cluster.base import Cluster
from sweep.cluster.fleet import Fleet
from sweep.cluster.jobs import job_for
from sweep.cluster.nodes import require_room
from sweep.cluster.placement import place
from sweep.errors import Failure
from sweep.plan.plan import Plan
from sweep.serve.deployment import Front, Observer


async def serve(
    cluster: Cluster,
    plan: Plan,
    observer: Observer,
    say: Callable[[str], None],
    on_ready: Callable[[Front, str], None],
) -> None:
    """Runs until it is cancelled, or raises Failure. `on_ready` is also told the name of the first node."""
    [work], fleet = plan.works, Fleet(cluster, plan, say)
    nodes = await fleet.discover()
    require_room(nodes, plan)
    await fleet.stage(nodes)
    staged = [node for node in nodes if node.id not in fleet.unstaged([work])]
    if not (placements := place([job_for([work], plan.config.exclusive)], staged, busy={})):
        outcomes = (fleet.stager.outcome(node, work.server) for node in nodes)
        raise next(outcome for outcome in outcomes if isinstance(outcome, Failure))
    boot, failure = fleet.boot(work.server, placements[0]), None
    try:
        front = await boot.start(observer)
        await boot.while_up(boot.ready())
        on_ready(front, boot.columns["node"].partition(",")[0])
        await boot.while_up(boot.exited())
        failure = await boot.diagnose()
    except Failure as error:
        failure = error
    finally:
        await boot.stop(at_once=failure is None)
    if failure:
        raise failure
