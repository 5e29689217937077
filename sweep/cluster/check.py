"""Finds what would make a plan fail, on each node that can be asked."""

import asyncio
import os
from collections.abc import Iterable, Iterator, Sequence

from sweep.cluster.connect import connected
from sweep.cluster.fleet import Fleet, stored_pins
from sweep.cluster.nodes import packing_cautions, room_problems, this_machine
from sweep.cluster.placement import Node
from sweep.core.errors import Failure, UsageError
from sweep.measure.harness import check_harnesses, harnesses_among
from sweep.node.actors import Cluster
from sweep.node.facts import NodeFacts
from sweep.plan.plan import Plan
from sweep.runtimes.base import Finding, Problem, Unchecked
from sweep.runtimes.readiness import (
    check_node_and_commands,
    check_tokenizer,
    check_writable,
    failure_as_problem,
)
from sweep.serve.endpoint import Endpoint

HERE = ""
Located = tuple[str, Finding]  # the name of a node, and a finding about it
_NO_CLUSTER = Unchecked(
    "No Ray cluster was joined, so the nodes' GPUs and file limits were not checked. "
    "This machine's tools and folders were checked in place of theirs."
)


def check(plan: Plan) -> list[Located]:
    found, settings = list(_check_driver(plan)), plan.config.cluster
    if plan.config.url:
        return _at(HERE, [*found, *failure_as_problem(_check_endpoint(plan))])
    if settings.kind != "ray":
        found += _check_room(this_machine(plan), plan)
    else:
        try:
            with connected(settings) as cluster:
                return _at(HERE, found) + asyncio.run(_check_cluster(cluster, plan))
        except UsageError as error:
            found += [_NO_CLUSTER] if settings.address == "auto" else [Problem(str(error), ""), _NO_CLUSTER]
    servers = [work.server for work in plan.works]
    return _at(HERE, [*found, *check_node_and_commands(servers, os.environ, stored_pins(plan))])


def _at(node: str, findings: Iterable[Finding]) -> list[Located]:
    return [(node, finding) for finding in findings]


def _check_room(nodes: Sequence[Node], plan: Plan) -> list[Finding]:
    return [*room_problems(nodes, plan), *packing_cautions(nodes, plan)]


def _check_driver(plan: Plan) -> Iterator[Finding]:
    yield from check_writable(plan.results_dir.absolute(), "results_dir")
    for each in plan.distinct_evals:
        try:
            each.prepare()
        except UsageError as error:
            yield Problem(str(error), "")
    yield from check_harnesses(harnesses_among(plan.distinct_evals), os.environ, plan.timeouts.stall_s)


def _check_endpoint(plan: Plan) -> Iterator[Finding]:
    endpoint = Endpoint(plan.works[0].server)
    yield from check_tokenizer(endpoint.tokenizer_name, os.environ) if plan.points else ()


async def _check_cluster(cluster: Cluster, plan: Plan) -> list[Located]:
    async def ask(facts: NodeFacts) -> list[Located]:
        actor, servers = fleet.actors[facts.id], fleet.stager.servers_for(facts, plan.works)
        try:
            findings = await actor.run(check_node_and_commands, servers, actor.environ, fleet.stager.pins)
            if harnesses := harnesses_among(plan.distinct_evals):
                findings += await actor.run(check_harnesses, harnesses, actor.environ, plan.timeouts.stall_s)
        except Failure as failure:
            findings = [Problem(failure.message, "")]
        return _at(facts.name, findings)

    left_out: list[str] = []
    fleet = Fleet(cluster, plan, left_out.append)
    nodes = await fleet.discover()
    answers = await asyncio.gather(*map(ask, dict.fromkeys(node.facts for node in nodes)))
    return sum(answers, _at(HERE, [*map(Unchecked, left_out), *_check_room(nodes, plan)]))
