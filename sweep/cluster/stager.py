"""Stages each node for the servers that it could run, with one image and one revision for all nodes."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import AsyncExitStack
from dataclasses import replace

from sweep.cluster.nodes import nodes_of
from sweep.cluster.placement import Node, job_for
from sweep.core.errors import Failure
from sweep.engines.base import Role
from sweep.model import Server, Work
from sweep.node.actors import Actor
from sweep.node.facts import NodeFacts
from sweep.plan.plan import Plan
from sweep.runtimes.readiness import as_failure, check_node
from sweep.runtimes.staging import Pins, Staged, distinct_needs, stage, staging_key
from sweep.store.journal import read_journal


class Stager:
    def __init__(self, plan: Plan, say: Callable[[str], None]) -> None:
        self._plan, self._say = plan, say
        self.pins = self._stored_pins = stored_pins(plan)
        self._pinning, self._pinned = asyncio.Lock(), set[str]()
        self._outcomes: dict[tuple[str, str], Staged | Failure] = {}  # by real node and staging key
        shapes = {(*distinct_needs([w.server]), w.server.hardware, w.server.gpus): w for w in plan.works}
        self._examples = list(shapes.values())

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
        """The cheap checks come first, so that nothing is downloaded for a server that cannot start."""
        servers = distinct_needs(self.servers_for(facts, self._examples))
        prefix = f"{facts.name}: " if self._plan.config.cluster.kind == "ray" else ""
        try:
            findings = await actor.run(check_node, list(servers.values()), actor.environ, self.pins)
            failures = {key: as_failure(found) for key, found in findings.items()}
        except Failure as failure:
            failures = dict.fromkeys(servers, failure)
        for key, server in servers.items():
            outcome = failures[key] or await self._stage(actor, server, prefix)
            self._outcomes[facts.id, key] = outcome
            if prefix and isinstance(outcome, Failure):
                self._say(prefix + outcome.message)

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
