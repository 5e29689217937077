"""Runs what is left of a plan: on Ray, or in this process for a server that is already up."""

import asyncio
import os
from contextlib import closing
from datetime import UTC, datetime, timedelta

from sweep.cluster.connect import connected
from sweep.cluster.nodes import require_room, this_machine
from sweep.cluster.recorder import PreparedEvals, Recorder, Watcher, measure_on, new_boot_id, record_failure
from sweep.cluster.scheduler import Scheduler
from sweep.core.errors import Failure, Status, UsageError
from sweep.load.clients import raise_file_limit
from sweep.measure.harness import Installation, harnesses_among, stage_harnesses
from sweep.plan.plan import Plan
from sweep.serve.endpoint import Endpoint
from sweep.store.ledger import Ledger

_RESUME_WITHIN = timedelta(hours=1)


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
    return {each.name: each.prepare() for each in plan.distinct_evals}


def run(ledger: Ledger, watcher: Watcher) -> None:
    prepared = prepare_evals(ledger.plan)
    _stage_harnesses(ledger.plan, watcher)
    if ledger.plan.config.url:
        _run_on_endpoint(ledger, prepared, watcher)
        return
    with connected(ledger.plan.config.cluster) as cluster:
        asyncio.run(Scheduler(cluster, ledger, prepared, watcher).run())


def _stage_harnesses(plan: Plan, watcher: Watcher) -> None:
    """Each node stages them too. Doing it here first refuses a wrong task before anything is started."""
    try:
        for line in stage_harnesses(harnesses_among(plan.distinct_evals), os.environ, plan.timeouts.stall_s):
            watcher.say(line)
    except Failure as failure:
        raise UsageError(failure.message) from None


def _run_on_endpoint(ledger: Ledger, prepared: PreparedEvals, watcher: Watcher) -> None:
    [work], plan = ledger.works(), ledger.plan
    try:
        endpoint = Endpoint(work.server)
    except Failure as failure:
        ledger.resume(work, builds=(), only_from=new_boot_id(work.server))
        watcher.resumed()
        record_failure(work, failure, ledger, watcher)
        return
    boot_id = _stopped_run(ledger, endpoint) or new_boot_id(work.server)
    origin = endpoint.columns | {"boot_id": boot_id, "endpoint_id": endpoint.start_id or boot_id}
    ledger.resume(work, [endpoint.columns["engine_build"]], only_from=boot_id)
    watcher.resumed()
    if (left := ledger.left(work)) is None:
        return
    harnesses = harnesses_among(each.eval for each in left.evals)
    needs_tokenizer = left.points or any(Installation(each, os.environ).needs_tokenizer for each in harnesses)
    try:
        for line in (
            endpoint.stage(plan.config.loadgen if left.points else "builtin") if needs_tokenizer else ()
        ):
            watcher.say(line)
    except Failure as failure:
        raise UsageError(failure.message) from None
    # Not asyncio.run, under which Ctrl-C would wait for the end of the point.
    with (
        Recorder(work, origin, ledger, watcher) as recorder,
        closing(asyncio.new_event_loop()) as loop,
    ):
        loop.run_until_complete(measure_on(endpoint, recorder, prepared, plan.timeouts))
    if recorder.failure:
        recorder.fail_remaining()


def _stopped_run(ledger: Ledger, endpoint: Endpoint) -> str | None:
    """The `boot_id` of a run to resume. The server must not have restarted since, as far as can be known."""
    last = ledger.unfinished_run()
    if last is None or last["status"] == Status.UNREACHABLE:
        return None
    if endpoint.start_id:
        is_same = last.get("endpoint_id") == endpoint.start_id
    else:
        is_recent = datetime.now(UTC) - last["finished_at"] < _RESUME_WITHIN
        is_same = is_recent and last.get("endpoint_id") == last["boot_id"]
    return last["boot_id"] if is_same else None
