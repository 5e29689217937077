"""Builds a cell's deployment: a recipe for each role, and from those its workers and its router."""

from collections.abc import Iterator
from dataclasses import replace

from sweep.config.run import Config
from sweep.config.schema import Model
from sweep.core.errors import UsageError
from sweep.model.packing import pack
from sweep.model.server import Server
from sweep.plan.cells import Cell
from sweep.plan.recipe import Recipe
from sweep.plan.recipe_refusals import recipe_problems
from sweep.plan.servers import server_for, service_for


def shape_of(cell: Cell) -> list[object]:
    """What sets a cell's series apart, beyond tp, ep and dp_attention. It is empty if nothing does."""
    if not cell.row.prefill and cell.sizes.replicas * cell.layout.gpus == cell.layout.tp:
        return []
    return [(own.role, own.sizes.replicas, vars(own.layout)) for own in cell.for_each_role() if own.is_worker]


class Recipes:
    """`roles` pairs the cell, as each role sees it, with that role's recipe. The workers' come first."""

    def __init__(self, cell: Cell, config: Config) -> None:
        self._cell, self._config = cell, config
        self.roles = [(own, Recipe(own, config)) for own in cell.for_each_role()]

    def depends_on(self, variable: str) -> bool:
        return any(recipe.depends_on(variable) for _, recipe in self.roles)

    def problems(self, model: Model | None = None) -> Iterator[str]:
        """Why the workers cannot run, or could not if their recipes were for another `model`."""
        for cell, recipe in self.roles:
            if cell.is_worker:
                yield from recipe_problems(
                    replace(cell, model=model) if model else cell, recipe, self._config
                )

    def servers(self, concurrency: int | None, fixed_acceptance: bool) -> list[tuple[Recipe, Server]]:
        """One server for each of `roles`, after the recipe that it came from."""
        built: list[tuple[Recipe, Server]] = []
        for cell, recipe in self.roles:
            if not cell.is_worker:
                worker = next(server for _, server in reversed(built) if server.is_worker)
                built.append((recipe, service_for(cell, recipe, concurrency, self._config, worker)))
                continue
            server = server_for(cell, recipe, concurrency, self._config)
            if (
                fixed_acceptance
                and server.speculative
                and (length := recipe.settings.get("acceptance_length"))
            ):
                recipe = recipe.with_fixed_acceptance(length)
                fixed = server_for(cell, recipe, concurrency, self._config)
                server = replace(fixed, fixed_acceptance_length=length)
            built.append((recipe, server))
        return built

    def deployment(self, servers: list[Server]) -> Server:
        """Puts the roles' servers together. A server that has no router is its own deployment."""
        if len(servers) == 1:
            return servers[0]
        counts = (cell.sizes.replicas if cell.is_worker else 1 for cell, _ in self.roles)
        members = tuple(server for server, count in zip(servers, counts, strict=True) for _ in range(count))
        workers = [member for member in members if member.is_worker]
        if len({worker.served_name for worker in workers}) > 1:
            raise UsageError(f"{self._cell}: prefill and decode must have the same served-model-name.")
        sizes = [worker.gpus or 0 for worker in workers]
        spots = pack(sizes, self._cell.hardware.gpus_per_node)
        return replace(
            workers[-1],
            own_members=members,
            gpus=sum(sizes),
            nodes=len({spot.node for ranks in spots for spot in ranks}),
            context=min(filter(None, (worker.context for worker in workers)), default=None),
            prefix_cache=any(worker.prefix_cache for worker in workers),
        )
