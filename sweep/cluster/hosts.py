"""Nodes as the scheduler sees them: real or virtual, with their cards, GPUs and CPUs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from sweep.cluster.jobs import job_for
from sweep.cluster.placement import Node, share_cpus
from sweep.errors import Failure, UsageError
from sweep.plan.plan import Plan
from sweep.serve.findings import Problem
from sweep.serve.node import Machine, Slot, inspect_machine
from sweep.serve.staging import Staged

_SPARE_FILES = 128


@dataclass(frozen=True)
class Member:
    """A machine of the Ray cluster."""

    ray_id: str
    name: str
    address: str
    machine: Machine
    ray_gpus: int = 0
    ray_card: str = ""
    staged: dict[str, Staged | Failure] = field(default_factory=dict, compare=False)  # by staging key


@dataclass(frozen=True)
class Host:
    node: Node
    name: str
    member: Member
    reported: str  # what it calls its card
    virtual: bool = False

    def slot(self, group: range, gpus: int) -> Slot:
        """`group` is what the job holds, and its server uses the first `gpus` of them."""
        machine = self.member.machine
        real = () if self.virtual else machine.gpus[: self.node.gpus]
        ids = [gpu.id for gpu in real] or list(map(str, range(self.node.gpus)))
        near = [set(gpu.near_cpus) for gpu in real] or [set[int]()] * self.node.units
        cpus = ((), ()) if self.virtual else share_cpus(machine.cpus, near, group)
        used = tuple(ids[position] for position in group[:gpus])
        return Slot(self.name, self.node.id, self.member.address, used, *cpus, virtual=self.virtual)

    def __str__(self) -> str:
        return f"{self.node.gpus} x {self.reported}" if self.node.gpus else "no GPU"


def hosts_of(member: Member, plan: Plan) -> list[Host]:
    config, gpus = plan.config, member.machine.gpus
    cards = config.hardware.values()
    if config.simulated and not member.ray_gpus:
        return _virtual_hosts(member, plan)
    count = member.ray_gpus or (len(gpus) if config.cluster.kind == "local" else 0)
    count = min(count, len(gpus) or count) if not config.simulated else count
    names = [name for name in (gpus[0].name if gpus else "", member.ray_card) if name]
    aliased = {config.cluster.aliases.get(name) for name in names}
    own = {card.name for card in cards if card.name in aliased or any(map(card.is_called, names))}
    own |= {card.name for card in cards if not card.gpus_per_node}
    node = Node(member.ray_id, frozenset(own), count)
    return [Host(node, member.name, member, names[0] if names else "an unnamed card", config.simulated)]


def _virtual_hosts(member: Member, plan: Plan) -> list[Host]:
    hosts: list[Host] = []
    for card in plan.config.hardware.values():
        widest = max(
            (work.server.nodes for work in plan.works if work.server.hardware == card.name), default=0
        )
        for number in range(max(widest, plan.config.cluster.virtual_nodes)):
            name = f"virtual-{card.name}-{number}"
            node = Node(f"{member.ray_id}/{len(hosts)}", frozenset([card.name]), card.gpus_per_node)
            on_cluster = plan.config.cluster.kind == "ray"
            hosts.append(Host(node, f"{member.name}/{name}" if on_cluster else name, member, card.name, True))
    return hosts


def this_machine(plan: Plan) -> list[Host]:
    return hosts_of(Member("", "this machine", "", inspect_machine()), plan)


def require_room(hosts: Sequence[Host], plan: Plan) -> None:
    """Refuses work that no node could ever take, which would otherwise wait for ever."""
    if problems := [f"{problem.what}\n{problem.remedy}" for problem in room_problems(hosts, plan)]:
        raise UsageError("\n".join(problems))


def room_problems(hosts: Sequence[Host], plan: Plan) -> Iterator[Problem]:
    shapes = {replace(job_for([work], exclusive=False), id="", seconds=0) for work in plan.works}
    if unmet := [job for job in shapes if sum(job.can_use(host.node) for host in hosts) < job.nodes]:
        needs = sorted(
            {f"{job.gpus} x {job.card}" + f" on each of {job.nodes} nodes" * (job.nodes > 1) for job in unmet}
        )
        has = "; ".join(f"{host.name} has {host}" for host in hosts[:8])
        yield Problem(
            f"{plan.experiment} needs GPUs that are not here: {', '.join(needs)}. Found: {has}.",
            "Choose another GPU type with hardware=NAME, or add cluster=ray if the GPUs are on other nodes. "
            "`python -m sweep plan` shows the commands, and cluster=rehearsal runs them without GPUs.",
        )
    streams = max((point.load.concurrency or 0 for point in plan.points), default=0)
    for member in {host.member.ray_id: host.member for host in hosts}.values():
        if (limit := member.machine.most_files) < streams + _SPARE_FILES:
            yield Problem(
                f"Concurrency {streams} needs more open files than the hard limit (ulimit -Hn) "
                f"of {limit} on {member.name}.",
                f"Have that limit raised to {streams + _SPARE_FILES} or more, or lower the concurrency.",
            )
