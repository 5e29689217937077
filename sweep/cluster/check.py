"""Finds what would make a plan fail, on each node that can be asked."""

import asyncio
import os
from collections.abc import Iterator
from itertools import chain

from sweep.cluster.connect import connected
from sweep.cluster.hosts import room_problems, this_machine
from sweep.cluster.pins import stored_pins
from sweep.errors import Failure, UsageError
from sweep.evals.exam import prepare
from sweep.plan.plan import Plan
from sweep.serve.endpoint import Endpoint
from sweep.serve.findings import Finding, Problem, Unchecked
from sweep.serve.readiness import check_commands, check_node, check_tokenizer, check_writable

HERE = "this machine"
Located = tuple[str, Finding]  # a finding, and the name of the node that it is about


def check(plan: Plan) -> Iterator[Located]:
    yield from ((HERE, finding) for finding in _check_driver(plan))
    cluster = plan.config.cluster
    if plan.config.url:
        yield from ((HERE, finding) for finding in _check_endpoint(plan))
        return
    if cluster.kind != "ray":
        yield from ((HERE, problem) for problem in room_problems(this_machine(plan), plan))
        yield from _check_this_machine(plan)
        return
    try:
        with connected(cluster):
            found = asyncio.run(_check_cluster(plan))
    except UsageError as error:
        if cluster.address != "auto":
            yield HERE, Problem(str(error), "")
        yield (
            HERE,
            Unchecked(
                "No Ray cluster was joined, so the nodes' GPUs and file limits were not checked, "
                "and this machine's tools and folders were checked in place of theirs."
            ),
        )
        found = list(_check_this_machine(plan))
    yield from found


def _check_driver(plan: Plan) -> Iterator[Finding]:
    yield from check_writable(plan.results_dir.absolute(), "results_dir")
    # Evals that differ only in concurrency ask the same questions.
    for settings in {check.eval.name: check.eval for check in plan.checks}.values():
        try:
            prepare(settings, plan.config.simulated)
        except UsageError as error:
            remedy = "" if settings.data else "Or run `python -m sweep stage` where it can be downloaded."
            yield Problem(str(error), remedy)


def _check_endpoint(plan: Plan) -> Iterator[Finding]:
    try:
        endpoint = Endpoint(plan.works[0].server)
    except Failure as failure:
        yield Problem(failure.message, "")
    else:
        yield from check_tokenizer(endpoint.tokenizer_name, os.environ) if plan.points else ()


def _check_this_machine(plan: Plan) -> Iterator[Located]:
    servers, pins = [work.server for work in plan.works], stored_pins(plan)
    for finding in chain(
        *check_node(servers, os.environ, pins).values(), check_commands(servers, os.environ, pins)
    ):
        yield HERE, finding


async def _check_cluster(plan: Plan) -> list[Located]:
    from sweep.cluster.fleet import Fleet  # Ray may be imported only once its settings are in place

    left_out: list[str] = []
    fleet = Fleet(plan, left_out.append)
    hosts = await fleet.discover()
    found: list[Located] = [("the cluster", Unchecked(line)) for line in left_out]
    found += [("the cluster", problem) for problem in room_problems(hosts, plan)]
    return found + await fleet.check(hosts)
