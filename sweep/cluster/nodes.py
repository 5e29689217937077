"""Matches the cluster's nodes to the plan's GPU types, and gives out their GPUs and CPUs."""

import os
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sweep.cluster.placement import Node, job_on, share_cpus
from sweep.core.errors import UsageError
from sweep.model.parts import Part
from sweep.node.facts import NodeFacts, Slot, inspect_node
from sweep.plan.plan import Plan
from sweep.runtimes.base import Caution, Problem

_SPARE_FILES = 128


def nodes_of(facts: NodeFacts, plan: Plan) -> list[Node]:
    """Usually returns one node. In a rehearsal, a node without GPUs stands in for several virtual ones."""
    config, gpus = plan.config, facts.gpus
    if config.simulated and not facts.declared_gpus:
        return _virtual_nodes(facts, plan)
    count = facts.declared_gpus or (len(gpus) if config.cluster.kind == "local" else 0)
    count = min(count, len(gpus) or count) if not config.simulated else count
    names = [name for name in (gpus[0].name if gpus else "", facts.declared_type) if name]
    aliased = {config.cluster.aliases.get(name) for name in names}
    gpu_types = frozenset(
        each.name
        for each in config.hardware.values()
        if each.name in aliased or any(map(each.is_called, names)) or not each.gpus_per_node
    )
    return [Node(facts.id, gpu_types, count, facts.name, facts, config.simulated)]


def this_machine(plan: Plan) -> list[Node]:
    return nodes_of(replace(inspect_node(NodeFacts("", ""), os.environ), name="this machine"), plan)


def slot_on(node: Node, group: range, gpus: int) -> Slot:
    """`group` is the positions of the GPUs that a job holds, and its server uses the first `gpus` of them."""
    real = () if node.virtual else node.facts.gpus[: node.gpus]
    ids = [gpu.id for gpu in real] or list(map(str, range(node.gpus)))
    near = [set(gpu.near_cpus) for gpu in real] or [set[int]()] * node.units
    cpus = ((), ()) if node.virtual else share_cpus(node.facts.cpus, near, group)
    used = tuple(ids[position] for position in group[:gpus])
    return Slot(node.name, node.id, node.facts.address, used, *cpus, virtual=node.virtual)


def slots_on(node: Node, group: range, parts: Sequence[Part]) -> list[Slot]:
    """Divides a job's GPUs on one node among a deployment's parts there, of which the workers come first."""
    spots = [part.spot.gpus for part in parts if part.server.is_worker]
    # A worker that is alone gets all of the group's CPUs, as do workers that have no GPUs.
    slots = [
        slot_on(node, group[gpus.start : gpus.stop] if gpus and len(spots) > 1 else group, len(gpus))
        for gpus in spots
    ]
    if {"prefill", "decode"} <= {part.server.role for part in parts}:
        everyones = [gpu_id for slot in slots for gpu_id in slot.gpu_ids]
        slots = [
            replace(slot, peer_gpu_ids=tuple(gpu_id for gpu_id in everyones if gpu_id not in slot.gpu_ids))
            for slot in slots
        ]
    # The router may use any worker's CPUs, but it stays off the load generator's.
    cpus = tuple(dict.fromkeys(cpu for slot in slots for cpu in slot.server_cpus))
    slots += [replace(slots[0], gpu_ids=(), peer_gpu_ids=(), server_cpus=cpus)] * (len(parts) - len(spots))
    return [slots[0], *(replace(slot, lock_without_gpus=uuid.uuid4().hex) for slot in slots[1:])]


def require_room(nodes: Sequence[Node], plan: Plan) -> None:
    """Refuses work that no node could ever take, which would otherwise wait for ever."""
    if problems := [f"{problem.what}\n{problem.remedy}" for problem in room_problems(nodes, plan)]:
        raise UsageError("\n".join(problems))


def room_problems(nodes: Sequence[Node], plan: Plan) -> Iterator[Problem]:
    shapes = {replace(job_on(nodes, [work], exclusive=False), id="", seconds=0) for work in plan.works}
    if unmet := [job for job in shapes if not replace(job, memory=0).fits(nodes)]:
        needs = {f"{j.gpus} x {j.gpu_type}" + f" on each of {j.nodes} nodes" * (j.nodes > 1) for j in unmet}
        has = "; ".join(f"{node.name} has {_gpus_of(node)}" for node in nodes[:8])
        yield Problem(
            f"{plan.experiment} needs GPUs that are not here: {', '.join(sorted(needs))}. Found: {has}.",
            "Choose another GPU type with hardware=NAME, or add cluster=ray if the GPUs are on other nodes. "
            "`python -m sweep plan` shows the commands, and cluster=rehearsal runs them without GPUs.",
        )
    for job in sorted(shapes.difference(unmet), key=lambda job: job.memory):
        if not job.fits(nodes):
            has = "; ".join(
                f"{node.name} has {node.facts.memory / 2**30:,.0f} GiB"
                for node in list(filter(replace(job, memory=0).can_use, nodes))[:8]
            )
            yield Problem(
                f"A server on {job.gpus} x {job.gpu_type} offloads KV to {job.memory / 2**30:,.0f} GiB "
                f"of its node's memory, which is not there. Found: {has}.",
                "Lower its budget, or give the job more memory, as with Slurm's --mem=0. vLLM takes its "
                "budget once for each data-parallel rank, and SGLang once for each GPU.",
            )
    streams = max((point.load.concurrency or 0 for point in plan.points), default=0)
    for facts in dict.fromkeys(node.facts for node in nodes):
        if facts.max_files < streams + _SPARE_FILES:
            yield Problem(
                f"Concurrency {streams} needs more open files than the hard limit (ulimit -Hn) "
                f"of {facts.max_files} on {facts.name}.",
                f"Have that limit raised to {streams + _SPARE_FILES} or more, or lower the concurrency.",
            )


def packing_cautions(nodes: Sequence[Node], plan: Plan) -> Iterator[Caution]:
    for work in plan.works:
        if (job := job_on(nodes, [work], exclusive=False)).packed and job.fits(nodes):
            yield Caution(
                f"{plan.names.server([work.first.columns()])} is to be spread over {work.server.nodes} "
                f"nodes. There are too few, so its workers will be packed into {job.nodes}."
            )


def _virtual_nodes(facts: NodeFacts, plan: Plan) -> list[Node]:
    nodes: list[Node] = []
    prefix = f"{facts.name}/" if plan.config.cluster.kind == "ray" else ""
    for gpu_type in plan.config.hardware.values():
        widths = [work.server.nodes for work in plan.works if work.server.hardware == gpu_type.name]
        for number in range(max([*widths, plan.config.cluster.virtual_nodes])):
            name, types = f"{prefix}virtual-{gpu_type.name}-{number}", frozenset([gpu_type.name])
            nodes.append(Node(f"{facts.id}/{len(nodes)}", types, gpu_type.gpus_per_node, name, facts, True))
    return nodes


def _gpus_of(node: Node) -> str:
    names = (*(gpu.name for gpu in node.facts.gpus), node.facts.declared_type, *node.gpu_types, "unnamed GPU")
    return f"{node.gpus} x {next(filter(None, names))}" if node.gpus else "no GPU"
