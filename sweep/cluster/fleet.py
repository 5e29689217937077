"""The cluster's nodes: finds them, stages them, and notices when they come and go."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial

from sweep.cluster.commits import Courier
from sweep.cluster.nodes import nodes_of, packing_cautions, require_room, slots_on
from sweep.cluster.placement import Node, Placement, job_for
from sweep.core.errors import Failure, Status, UsageError
from sweep.engines.base import Role
from sweep.measure.harness import harnesses_among, stage_harnesses
from sweep.model import Server, Work
from sweep.model.parts import parts_of, spread_out, with_key
from sweep.node.actors import Actor, Cluster
from sweep.node.facts import NodeFacts, Slot, inspect_node
from sweep.plan.plan import Plan
from sweep.runtimes.readiness import as_failure, check_node
from sweep.runtimes.staging import Pins, Staged, distinct_needs, stage, staging_key
from sweep.serve.boot import Boot, PlacedPart
from sweep.serve.claim import wait_until_released
from sweep.store.files import read_journal

_ANSWER_S = 5  # giving up early is safe, because the next boot waits for the slot's lock
_SHUTDOWN_S = 1  # a node that is shutting down may still answer for this long after its server has died


class Fleet:
    def __init__(self, cluster: Cluster, plan: Plan, say: Callable[[str], None]) -> None:
        self.cluster, self._plan, self._say = cluster, plan, say
        self.stager = Stager(plan, say)
        self.nodes: dict[str, Node] = {}  # those that are alive and staged, by id
        self.actors: dict[str, Actor] = {}  # by the id of a real node
        self._names: Counter[str] = Counter()
        self.joining: dict[str, asyncio.Task[None]] = {}  # new nodes that are still being staged

    async def start(self) -> None:
        """Finds the nodes and stages them. Raises UsageError if they could never run the plan."""
        nodes = await self.discover()
        require_room(nodes, self._plan)
        for caution in dict.fromkeys(packing_cautions(nodes, self._plan)):
            self._say(caution.what)
        await self._stage(nodes)
        if refusals := self.stager.refusals():
            raise UsageError("\n".join(refusals))

    async def stage_more(self, works: Iterable[Work]) -> None:
        """Stages what these servers need beyond the plan's own, such as a commit that a strategy chose."""
        if self.stager.expect(works):
            await self._stage_each(node.facts for node in self.nodes.values())

    async def discover(self) -> list[Node]:
        """Waits for as many nodes as the config expects, and inspects them."""
        settings = self._plan.config.cluster
        deadline = time.monotonic() + settings.wait_s
        while len(alive := await self.cluster.alive()) < settings.nodes:
            if time.monotonic() > deadline:
                self._say(f"Going on with {len(alive)} of {settings.nodes} nodes. The others may still join.")
                break
            await asyncio.sleep(0.2)
        return [node for nodes in await asyncio.gather(*map(self._inspect, alive)) for node in nodes]

    async def _stage(self, nodes: Sequence[Node]) -> None:
        await self._stage_each(node.facts for node in nodes)
        self.nodes |= {node.id: node for node in nodes}

    async def _stage_each(self, real: Iterable[NodeFacts]) -> None:
        await asyncio.gather(
            *(self.stager.stage(self.actors[facts.id], facts) for facts in dict.fromkeys(real))
        )

    async def refresh(self) -> None:
        alive = {facts.id: facts for facts in await self.cluster.alive()}
        for node in [node for node in self.nodes.values() if node.facts.id not in alive]:
            self._say(f"Node {node.name} is gone.")
            del self.nodes[node.id]
        for node_id in [node_id for node_id, task in self.joining.items() if task.done()]:
            self.joining.pop(node_id).result()
        for node_id in alive.keys() - self.actors.keys() - self.joining.keys():
            self.joining[node_id] = asyncio.create_task(self._join(alive[node_id]))

    async def lost(self, nodes: Sequence[Node]) -> list[Node]:
        """Those of the nodes that are dead. Each is asked, as Ray lists a dead one for some seconds more."""
        calls = (self.actors[node.facts.id].answer() for node in nodes)
        errors = await asyncio.gather(*calls, return_exceptions=True)
        await self.refresh()
        return [node for node, error in zip(nodes, errors, strict=True) if error]

    def unstaged(self, works: Sequence[Work]) -> frozenset[str]:
        members = distinct_needs(work.server for work in works).values()
        return frozenset(
            node.id
            for node in self.nodes.values()
            if not all(isinstance(self.stager.outcome(node, member), Staged) for member in members)
        )

    def boot(self, server: Server, placement: Placement) -> Boot:
        """Makes the actors for one boot on the placement's GPUs, one for each node."""
        is_packed = placement.job.packed and server.spread is not None
        if is_packed:
            server = spread_out(server, None)
        nodes = [self.nodes[node_id] for node_id in placement.taken][: server.nodes]
        parts, placed = with_key(parts_of(server), secrets.token_hex(16)), {}
        for number, node in enumerate(nodes):
            here = {index: part for index, part in enumerate(parts) if part.spot.node == number}
            slots = slots_on(node, placement.taken[node.id], list(here.values()))
            actor = self.cluster.server_actor(node.facts, sum(len(slot.gpu_ids) for slot in slots))
            staged = self.stager.by_role(node, server)
            for (index, part), slot in zip(here.items(), slots, strict=True):
                released = partial(self._wait_until_released, node, slot)
                placed[index] = PlacedPart(part, actor, slot, staged[part.server.role], released)
        in_order = [placed[index] for index in sorted(placed)]
        boot = Boot(server, in_order, self._plan.timeouts, partial(self._rule_out_a_shutdown, nodes))
        boot.columns["packed"] = is_packed
        return boot

    async def _rule_out_a_shutdown(self, nodes: Sequence[Node]) -> None:
        await asyncio.sleep(_SHUTDOWN_S)
        if lost := ", ".join(node.name for node in await self.lost(nodes)):
            raise Failure(Status.NODE_LOST, f"{lost} went down, and the server with it.")

    async def _wait_until_released(self, node: Node, slot: Slot) -> None:
        """Waits until a stopped server's processes are gone.

        It makes short calls with a time limit, because a call to a dead node never ends once Ray's head
        is gone too.
        """
        actor, deadline = self.actors[node.facts.id], time.monotonic() + self._plan.timeouts.stop_s + 20
        with suppress(Failure, TimeoutError):
            while node.id in self.nodes and time.monotonic() < deadline:
                if await asyncio.wait_for(actor.run(wait_until_released, slot, 1), _ANSWER_S):
                    return

    async def _join(self, listed: NodeFacts) -> None:
        if nodes := await self._inspect(listed):
            await self._stage(nodes)
            self._say(f"Node {nodes[0].facts.name} has joined.")

    async def _inspect(self, listed: NodeFacts) -> list[Node]:
        actor = self.actors[listed.id] = self.cluster.node_actor(listed)
        try:
            facts = await actor.run(inspect_node, listed, actor.environ)
        except Failure as failure:
            self._say(f"Node {listed.address} is left out. {failure}")
            return []
        self._names[facts.name] += 1
        if (count := self._names[facts.name]) > 1:
            facts = replace(facts, name=f"{facts.name}#{count}")
        actor.node = facts.name
        return nodes_of(facts, self._plan)


class Stager:
    def __init__(self, plan: Plan, say: Callable[[str], None]) -> None:
        self._plan, self._say = plan, say
        self.pins = self._stored_pins = stored_pins(plan)
        self._pinning, self._pinned = asyncio.Lock(), set[str]()
        self._outcomes: dict[tuple[str, str], Staged | Failure] = {}  # by real node and staging key
        self._courier = Courier(plan, say)
        self._examples: dict[object, Work] = {}  # one of each kind that is staged alike
        self.expect(plan.works)

    def expect(self, works: Iterable[Work]) -> bool:
        """Returns whether any of them needs something that the earlier ones did not."""
        known = len(self._examples)
        for work in works:
            server = work.server
            self._examples.setdefault((*distinct_needs([server]), server.hardware, server.gpus), work)
        return len(self._examples) > known

    def refusals(self) -> list[str]:
        """Why commits cannot run. Measuring the others would be a comparison with one side missing."""
        failures = (outcome for outcome in self._outcomes.values() if isinstance(outcome, Failure))
        return list(dict.fromkeys(each.message for each in failures if each.status is Status.COMMIT_REFUSED))

    def outcome(self, node: Node, server: Server) -> Staged | Failure | None:
        """What its workers got, unless any member failed. None if the node could not run it anyway."""
        for key in distinct_needs([server]):
            if not isinstance(outcome := self._outcomes.get((node.facts.id, key)), Staged):
                return outcome
        return self._outcomes[node.facts.id, staging_key(server)]

    def by_role(self, node: Node, server: Server) -> dict[Role, Staged]:
        """For a server that is staged. A router sees the workers' files, as Dynamo's reads the tokenizer."""
        staged, workers = {}, self.outcome(node, server)
        for role, member in {member.role: member for member in server.members}.items():
            own = self.outcome(node, member)
            assert isinstance(own, Staged) and isinstance(workers, Staged)
            staged[role] = own
            if role == "router":
                staged[role] = replace(workers, installed=own.installed, files=own.files)
        return staged

    def servers_for(self, facts: NodeFacts, works: Iterable[Work]) -> list[Server]:
        nodes = nodes_of(facts, self._plan)
        return [work.server for work in works if any(map(job_for([work], exclusive=False).can_use, nodes))]

    async def stage(self, actor: Actor, facts: NodeFacts) -> None:
        """Stages what the node lacks. It looks again at the end, as more may be expected by then."""
        prefix = f"{facts.name}: " if self._plan.config.cluster.kind == "ray" else ""
        while needs := self._unstaged(facts, self.servers_for(facts, self._examples.values())):
            commits = {key: each for key, each in needs.items() if each.runtime.commit and not each.simulated}
            bases = [each.without_commit() for each in commits.values()]
            plain = {key: each for key, each in needs.items() if key not in commits}
            await self._stage_plain(actor, facts, plain | self._unstaged(facts, bases), prefix)
            for key, server in commits.items():
                self._outcomes[facts.id, key] = await self._stage_commit(actor, facts, server)

    def _unstaged(self, facts: NodeFacts, servers: Iterable[Server]) -> dict[str, Server]:
        needs = distinct_needs(servers)
        return {key: server for key, server in needs.items() if (facts.id, key) not in self._outcomes}

    async def _stage_commit(self, actor: Actor, facts: NodeFacts, server: Server) -> Staged | Failure:
        base = self._outcomes[facts.id, staging_key(server.without_commit())]
        if isinstance(base, Failure):
            return base
        try:
            return await self._courier.stage(actor, server, base)
        except Failure as failure:
            return failure

    async def _stage_plain(
        self, actor: Actor, facts: NodeFacts, servers: dict[str, Server], prefix: str
    ) -> None:
        """The cheap checks come first, so that nothing is downloaded for a server that cannot start."""
        if not servers:
            return
        try:
            findings = await actor.run(check_node, list(servers.values()), actor.environ, self.pins)
            failures = {key: as_failure(found) for key, found in findings.items()}
            if not all(failures.values()):
                await self._stage_harnesses(actor, prefix)
        except Failure as failure:
            failures = dict.fromkeys(servers, failure)
        for key, server in servers.items():
            outcome = failures[key] or await self._stage(actor, server, prefix)
            self._outcomes[facts.id, key] = outcome
            if prefix and isinstance(outcome, Failure):
                self._say(prefix + outcome.message)

    async def _stage_harnesses(self, actor: Actor, prefix: str) -> None:
        """A harness runs on its server's node, so a node that cannot run it gets no server."""
        if harnesses := harnesses_among(self._plan.distinct_evals):
            steps = actor.stream(stage_harnesses, harnesses, actor.environ, self._plan.timeouts.stall_s)
            async for line in steps:
                if line:
                    self._say(prefix + line)

    async def _stage(self, actor: Actor, server: Server, prefix: str) -> Staged | Failure:
        """Nodes take turns to look tags and revisions up, until one has. The rest are given its answer."""
        async with AsyncExitStack() as turn:
            await turn.enter_async_context(self._pinning)
            if (key := staging_key(server)) in self._pinned:
                await turn.aclose()
            try:
                async for news in actor.stream(stage, server, actor.environ, self.pins):
                    if isinstance(news, str):
                        self._say(prefix + news)
                    elif isinstance(news, Pins) and key not in self._pinned:
                        for line in describe_kept(self._stored_pins, news):
                            self._say(line)
                        self.pins |= news
                        self._pinned.add(key)
                        await turn.aclose()
            except Failure as failure:
                return failure
        assert isinstance(news, Staged)
        return news


def stored_pins(plan: Plan) -> Pins:
    """A resumed run goes on with what its newest rows ran on, so that one curve never mixes two."""
    architectures = {work.server.hardware: work.server.cpu_architecture for work in plan.works}
    real = (row for _, row in read_journal(plan.results_dir / "journal.jsonl") if not row["simulated"])
    rows = [row for row in real if row.get("started_at") and row.get("engine_build")]
    pins = Pins()
    for row in sorted(rows, key=lambda row: row["started_at"]):
        pins |= Pins(revisions=row.get("revisions") or {})
        digest = row["engine_build"].partition(" + ")[0]
        if row.get("image") and digest.startswith("sha256:") and not plan.config.refresh_images:
            image = row["image"], architectures.get(row["hardware"], "of another plan")
            checked_at = {image: row["image_checked_at"].timestamp()} if row.get("image_checked_at") else {}
            pins |= Pins(images={image: digest}, checked_at=checked_at)
    return pins


def describe_kept(stored: Pins, used: Pins) -> Iterator[str]:
    for image, digest in used.images.items():
        if stored.images.get(image) == digest:
            yield (
                f"This resumed run keeps {image[0]} at {digest}, the image of its saved rows. "
                "Add refresh_images=true to look the tag up again."
            )
