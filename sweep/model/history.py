"""The commits or images that a bisection searches, and how a planned server becomes one of theirs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sweep.model.ids import digest
from sweep.model.point import Work
from sweep.model.server import Commit, Server


@dataclass(frozen=True)
class Revision:
    """A commit, or an image."""

    id: str  # the full hash, or the image's name
    name: str  # a short one, which is the arm of its rows
    commit: Commit | None = None

    def applied_to(self, server: Server) -> Server:
        if self.commit:
            return server.at_commit(self.commit)
        old = server.runtime.image

        def with_image(member: Server) -> Server:
            if member.runtime.image != old:  # a router may have an image of its own, or none
                return member
            return replace(member, runtime=replace(member.runtime, image=self.id))

        return replace(with_image(server), own_members=tuple(map(with_image, server.own_members)))


@dataclass(frozen=True)
class History:
    """`revisions` run from the good end to the bad end. Each can be given the same `works`."""

    noun: Literal["commit", "image"]
    revisions: Sequence[Revision]
    works: Sequence[Work]

    def works_at(self, position: int, repeat: int) -> list[Work]:
        """Every repeat gets the same prompts, as boots that are not a pair are compared too."""
        revision = self.revisions[position]
        servers = {
            work.server.recipe_id: replace(revision.applied_to(work.server), repeat=repeat)
            for work in self.works
        }

        def recipe_id(old: str) -> str:
            return servers[old].recipe_id if old in servers else digest(old, revision.id)

        works = []
        for work in self.works:
            server, arms = servers[work.server.recipe_id], (revision.name,)
            points = (
                replace(
                    point,
                    server=server,
                    arms=arms,
                    recipe_family_id=recipe_id(str(point.recipe_family_id)),
                    same_prompts=True,
                )
                for point in work.points
            )
            evals = (
                replace(
                    each,
                    server=server,
                    arms=arms,
                    vouches_for=recipe_id(each.vouches_for),
                    also_vouches_for=tuple(map(recipe_id, each.also_vouches_for)),
                )
                for each in work.evals
            )
            works.append(Work(server, tuple(points), tuple(evals)))
        return works
