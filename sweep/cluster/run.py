"""Runs what is left of a plan: on Ray, or in this process for a server that is already up."""

import asyncio
from contextlib import closing

from sweep.cluster.connect import connected
from sweep.cluster.measuring import PreparedEvals, measure_on
from sweep.cluster.nodes import require_room, this_machine
from sweep.cluster.recorder import Recorder, Watcher, record_failure
from sweep.cluster.scheduler import Scheduler
from sweep.errors import Failure, UsageError
from sweep.evals.prepared import prepare
from sweep.load.clients import raise_file_limit
from sweep.plan.plan import Plan
from sweep.serve.endpoint import Endpoint
from sweep.store.ledger import Ledger


def refuse_early(plan: Plan) -> None:
    """Refuses what this machine cannot run, before anything is started or written."""
    if plan.config.cluster.kind != "ray":
        try:
            raise_file_limit(max((point.load.concurrency or 0 for point in plan.points), default=0))
        except Failure as failure:
            raise UsageError(failure.message) from None
        if not plan.config.url:
            require_room(this_machine(plan), plan)


def prepare_evals(plan: Plan) -> PreparedEvals:
    """Downloads the evals' questions if they are not in the cache."""
    return {each: prepare(each, plan.config.simulated) for each in {planned.eval for planned in plan.evals}}


def run(ledger: Ledger, watcher: Watcher) -> None:
    prepared = prepare_evals(ledger.plan)
    if ledger.plan.config.url:
        _run_on_endpoint(ledger, prepared, watcher)
        return
    with connected(ledger.plan.config.cluster) as cluster:
        asyncio.run(Scheduler(cluster, ledger, prepared, watcher).run())


def _run_on_endpoint(ledger: Ledger, prepared: PreparedEvals, watcher: Watcher) -> None:
    [work], plan = ledger.works(), ledger.plan
    try:
        endpoint = Endpoint(work.server)
    except Failure as failure:
        ledger.resume(work, builds=())
        watcher.resumed()
        record_failure(work, failure, ledger, watcher)
        return
    ledger.resume(work, [endpoint.columns["engine_build"]])
    watcher.resumed()
    if (left := ledger.left(work)) is None:
        return
    try:
        for line in endpoint.stage(plan.config.loadgen) if left.points else ():
            watcher.say(line)
    except Failure as failure:
        hint = "\nName the server's tokenizer with tokenizer=NAME_OR_DIR." * ("tokenizer" in failure.message)
        raise UsageError(failure.message + hint) from None
    # Not asyncio.run, under which Ctrl-C would wait for the end of the point.
    with (
        Recorder(work, endpoint.columns, ledger, watcher) as recorder,
        closing(asyncio.new_event_loop()) as loop,
    ):
        loop.run_until_complete(measure_on(endpoint, recorder, prepared, plan.timeouts))
    if recorder.failure:
        recorder.fail_the_rest()
