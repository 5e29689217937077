"""Runs what is left of a plan: on Ray, or in this process for a server that is already up."""

import asyncio
from collections.abc import Mapping

from sweep.cluster.connect import connected
from sweep.cluster.hosts import require_room, this_machine
from sweep.cluster.recorder import Recorder, Watcher
from sweep.errors import Failure, UsageError
from sweep.evals.exam import Exam, prepare
from sweep.load.clients import raise_file_limit
from sweep.plan.plan import Plan
from sweep.plan.values import Eval, Work
from sweep.serve.bench import Assignment
from sweep.serve.endpoint import Endpoint
from sweep.serve.events import Failed
from sweep.store.ledger import Ledger


def preflight(plan: Plan) -> dict[Eval, Exam]:
    """Refuses at once what this machine cannot run, and fetches the checks' questions."""
    local = plan.config.cluster.kind != "ray"
    try:
        raise_file_limit(max((point.load.concurrency or 0 for point in plan.points if local), default=0))
    except Failure as failure:
        raise UsageError(failure.message) from None
    if local and not plan.works[0].server.url:
        require_room(this_machine(plan), plan)
    return {exam: prepare(exam, plan.config.simulated) for exam in {check.eval for check in plan.checks}}


def run(ledger: Ledger, exams: Mapping[Eval, Exam], watcher: Watcher) -> None:
    plan = ledger.plan
    if plan.works[0].server.url:
        return _run_on_endpoint(ledger, exams, watcher)
    with connected(plan.config.cluster):
        # Ray may be imported only once its settings are in place.
        from sweep.cluster.scheduler import Scheduler

        return asyncio.run(Scheduler(ledger, exams, watcher).run())


def _run_on_endpoint(ledger: Ledger, exams: Mapping[Eval, Exam], watcher: Watcher) -> None:
    plan = ledger.plan
    whole = Work(plan.works[0].server, tuple(plan.points), tuple(plan.checks))
    try:
        endpoint = Endpoint(whole.server)
    except Failure as failure:
        ledger.resume(whole, builds=())
        watcher.resumed()
        recorder = Recorder(whole, {}, ledger, watcher)
        recorder.take(Failed(failure.status, failure.message))
        recorder.fail_the_rest()
        return
    ledger.resume(whole, [endpoint.columns["engine_build"]])
    watcher.resumed()
    if (work := ledger.left(whole)) is None:
        return
    try:
        for line in endpoint.stage(plan.config.loadgen) if work.points else ():
            watcher.say(line)
    except Failure as failure:
        hint = "\nName the server's tokenizer with tokenizer=NAME_OR_DIR." * ("tokenizer" in failure.message)
        raise UsageError(failure.message + hint) from None
    probed = {point.id: ledger.probed(point) for point in work.points if point.search}
    recorder = Recorder(work, endpoint.columns, ledger, watcher)
    for event in endpoint.run(Assignment(work, plan.timeouts, exams, probed)):
        recorder.take(event)
    if recorder.failure:
        recorder.fail_the_rest()
