"""Expands cells into points, and gathers the points and evals under their servers."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

from sweep.config.compose import Written
from sweep.config.run import Config
from sweep.core.errors import UsageError
from sweep.core.words import counted
from sweep.memory.lookup import Checkpoints
from sweep.model.ids import digest
from sweep.model.point import PlannedEval, Point, Work
from sweep.model.server import Server
from sweep.plan.cells import Cell, cells_of, with_arm_applied
from sweep.plan.endpoint import endpoint_server
from sweep.plan.loads import Loads, load_problems, request_notes, unused_load_settings
from sweep.plan.notes import IgnoredSettings
from sweep.plan.points import PendingPoint, attach_evals, evals_to_run, filtered, separate_series
from sweep.plan.recipe import Recipe
from sweep.plan.refs import Refs
from sweep.plan.servers import Recipes, memory_problems, shape_of

Origins = dict[str, list[str]]
ServersAt = Callable[[int | None], tuple[Server, Server]]
"""For a concurrency, gives the server that is measured and the server that runs its evals."""

_FAMILY_CONCURRENCY = 1024
"""A series' `recipe_family_id` is its `recipe_id` at this concurrency. Any would do, but it cannot change."""


class Grid:
    """Turns a config into work. `catalog` holds the models and engines that an arm may switch to."""

    def __init__(self, config: Config, catalog: Config, refs: Refs, written: Written | None = None) -> None:
        self.config, self.catalog, self.refs = config, catalog, refs
        self.origins: dict[str, Origins] = {}  # by recipe_id
        self.notes: list[str] = []
        self._written = written or Written()
        self._ignored = IgnoredSettings(config, self._written)
        self._checkpoints = Checkpoints(asks_hub=not config.simulated)
        self._servers: dict[object, Server] = {}
        self._twins: dict[str, list[Server]] = defaultdict(list)  # by the first one's recipe_id

    def works(self) -> tuple[Work, ...]:
        """Evals are attached before the filter, so that narrowing a run does not move them."""
        grid, evals = self._distinct(self._workable_points()), self.config.eval.values()
        self.notes += self._ignored.notes()
        _link_rival_searches(grid)
        separate_series(grid)
        attach_evals(grid, evals)
        kept = filtered(grid, self.config.only)
        if self.config.tune.boots:
            kept = self._that_fit(kept)
        if refusal := next((each.refusal for each in kept if each.refusal), None):
            raise UsageError(refusal)
        points = [each.point for each in kept]
        loads = ((each.cell, each.point.load) for each in grid)
        self.notes += unused_load_settings(loads, self.config, self._written)
        self.notes += request_notes(points, self.config)
        measured = [] if self.config.checks_only else points
        works = _by_server(measured, evals_to_run(grid, points, evals))
        if not works:
            raise UsageError("checks_only=true runs only evals, and no eval applies here. Add eval=NAME.")
        return works

    def _workable_points(self) -> list[PendingPoint]:
        """Leaves out a combination of the axes that is refused, if another one works in its place."""
        grid = [pending for cell in cells_of(self.config) for pending in self._points_of(cell)]
        if not self.config.axes.choices:
            return grid
        refused = {(each.cell.place, each.point.axes): each for each in grid if each.refusal}
        working = {each.cell.place for each in grid if (each.cell.place, each.point.axes) not in refused}
        dropped = {key: each for key, each in refused.items() if each.cell.place in working}
        reasons = defaultdict(list)
        for each in dropped.values():
            reasons[each.refusal].append(str(each.cell.combination))
        for reason, names in reasons.items():
            first, *others = dict.fromkeys(names)
            more = f" (and {counted(len(others), 'other combination')})" if others else ""
            self.notes.append(f"{first}{more} is left out. {reason}")
        return [each for each in grid if (each.cell.place, each.point.axes) not in dropped]

    def _that_fit(self, grid: list[PendingPoint]) -> list[PendingPoint]:
        """To tuning, a row is one more choice. So it may be too small for the model, if another is not."""

        def is_too_small(each: PendingPoint) -> bool:
            return bool(each.refusal) and any(worker.fit.refusal for worker in each.point.server.workers)

        if all(map(is_too_small, grid)):
            return grid
        reasons = {each.cell.row_name: each.refusal for each in grid if is_too_small(each)}
        self.notes += [f"grid.{row} is left out. {reason}" for row, reason in reasons.items()]
        return [each for each in grid if not is_too_small(each)]

    def _distinct(self, grid: list[PendingPoint]) -> list[PendingPoint]:
        """Where several rows or arms give the same point, it is planned once and lists all its arms."""
        distinct: dict[str, PendingPoint] = {}
        for pending in grid:
            while (held := distinct.get(pending.point.id)) and _sends_other_requests(
                pending.point, held.point
            ):
                pending.point = pending.point.with_next_seed()
            first, cell = distinct.setdefault(pending.point.id, pending), pending.cell
            first.refusal = first.refusal or pending.refusal
            if cell.arm_name not in first.point.arms:
                first.point = replace(first.point, arms=(*first.point.arms, cell.arm_name))
            if cell.model.name != first.cell.model.name and cell.arm_name == first.cell.arm_name:
                self.notes.append(
                    f"model={cell.model.name} gives the same server as model={first.cell.model.name}. "
                    "The points that they share are measured once, and labelled with the latter."
                )
            if pending.point.axes != first.point.axes:
                self.notes.append(
                    f"{cell.combination} gives the same server as {first.cell.combination}. "
                    "The points that they share are measured once, and labelled with the latter."
                )
        return list(distinct.values())

    def _points_of(self, listed: Cell) -> Iterator[PendingPoint]:
        cell = with_arm_applied(listed, self.catalog, self.notes)
        loads = Loads(cell, self.config)
        isl, osl = (cell.isl, cell.osl) if loads.input_tokens else (None, None)
        place = [listed.facts[name] for name in ("model", "hardware", "engine", "workload", "tp", "ep")]
        file_name = loads.workload.data and Path(loads.workload.data.path).name
        series_id = digest(place, cell.layout.dp_attention, isl, osl, file_name)
        if self.config.url:
            servers_at, refusal, shape = self._endpoint(cell), None, []
        else:
            (servers_at, refusal), shape = self._servers_of(cell, listed), shape_of(cell)
        if shape:
            series_id = digest(series_id, shape)
        if axes := cell.combination.shown:
            series_id = digest(series_id, dict(axes))
        for concurrency, rate in loads.levels():
            measured, eval_server = servers_at(concurrency)
            load = loads.load(concurrency, rate, measured)
            problems = chain(
                memory_problems(cell, measured, self.config), load_problems(cell, measured, load)
            )
            load_refusal = refusal or next(problems, None)
            for repeat in range(cell.swept.repeats or 1):
                point = Point(
                    server=self._shared(measured, repeat),
                    load=load,
                    workload=cell.workload,
                    isl=isl,
                    osl=osl,
                    grid_row=cell.row_name,
                    series_id=series_id,
                    arms=(cell.arm_name,),
                    search=loads.search,
                    requests=loads.requests,
                    warmups=loads.warmups,
                    load_overrides=loads.overrides,
                    recipe_family_id=servers_at(_FAMILY_CONCURRENCY)[0].recipe_id,
                )
                yield PendingPoint(point, cell, self._shared(eval_server, 0), load_refusal)
        self.notes += loads.notes

    def _endpoint(self, cell: Cell) -> ServersAt:
        """With `loadgen=vllm` or `loadgen=sglang`, the client is installed from that engine's recipe."""
        client = replace(cell, engine=self.catalog.engine.get(self.config.loadgen, cell.engine))
        recipe = Recipe(client, self.config)
        endpoint = endpoint_server(recipe)
        self._ignored.see(recipe, speculative=False)
        return lambda concurrency: (endpoint, endpoint)

    def _servers_of(self, cell: Cell, listed: Cell) -> tuple[ServersAt, str | None]:
        """The cell's servers, and the reason why they cannot work if there is one."""
        recipes = Recipes(cell, self.config, self._checkpoints)
        fixes_acceptance = any(recipe.settings.get("acceptance_length") for recipe in recipes.roles)
        see = cache(self._ignored.see)  # a recipe is the same at every concurrency

        def build(concurrency: int | None, fixed_acceptance: bool) -> Server:
            built = recipes.servers(concurrency, fixed_acceptance)
            built = [(recipe, self.refs.pinned(server)) for recipe, server in built]
            deployment = self._with_twin_number(recipes.deployment([server for _, server in built]))
            for as_written, (recipe, server) in zip(recipes.roles, built, strict=True):
                see(as_written, server.speculative)
                self.origins.setdefault((server if server.router else deployment).recipe_id, recipe.origins)
            return deployment

        @cache
        def servers_at(concurrency: int | None) -> tuple[Server, Server]:
            server = build(concurrency, fixed_acceptance=False)
            is_fixed = fixes_acceptance and server.speculative
            return build(concurrency, fixed_acceptance=True) if is_fixed else server, server

        refusal = next(recipes.problems(), None)
        # A precision that was only guessed from the checkpoint's name is no ground for a refusal.
        is_guessed = cell.arm.checkpoint and not cell.arm.precision and cell.model.name == listed.model.name
        if refusal and is_guessed and not any(recipes.problems(listed.model)):
            self.notes.append(refusal)
            refusal = None
        varies = any("concurrency" in recipe.variables for recipe in recipes.roles)
        return (servers_at if varies else lambda _: servers_at(None)), refusal

    def _with_twin_number(self, server: Server) -> Server:
        """An id leaves secrets out, yet two servers that get different secrets must not become one."""
        twins = self._twins[server.recipe_id]
        number = next((n for n, twin in enumerate(twins) if twin.has_the_values_of(server)), len(twins))
        if number == len(twins):
            twins.append(server)
        return replace(server, twin=number) if number else server

    def _shared(self, server: Server, repeat: int) -> Server:
        """Points on the same server get the same object, so that its id is worked out once."""
        key = (server.recipe_id, repeat, server.axes)
        if key not in self._servers:
            self._servers[key] = replace(server, repeat=repeat) if repeat else server
        return self._servers[key]


def _sends_other_requests(point: Point, same_id: Point) -> bool:
    """An id holds neither the workload's name, which labels a curve, nor the secrets that a request has."""
    if point.workload == same_id.workload and dict(point.load.settings) == dict(same_id.load.settings):
        return False  # which is the usual case, and finding secrets is slow
    ours, theirs = (
        (each.workload, each.load.settings.sent_headers, each.load.settings.body, each.load.secrets)
        for each in (point, same_id)
    )
    return ours != theirs


def _link_rival_searches(grid: list[PendingPoint]) -> None:
    """Two searches that differ only in their counts of requests may have equal counts at some step."""
    alike: dict[tuple[str, str], list[Point]] = defaultdict(list)
    for each in grid:
        if (point := each.point).search:
            shape = replace(point.load.with_settings(seed=0), concurrency=None, request_rate=None)
            shape = replace(shape, num_requests=0, warmup_requests=0)
            earlier = alike[replace(point, load=shape).id, point.search.varies]
            if rivals := tuple(other for other in earlier if _sends_other_requests(point, other)):
                each.point = replace(point, rivals=rivals)
            earlier.append(each.point)


def _by_server(points: list[Point], evals: list[PlannedEval]) -> tuple[Work, ...]:
    points_on, evals_on = defaultdict(list), defaultdict(list)
    for point in points:
        points_on[point.server.id].append(point)
    for planned in evals:
        evals_on[planned.server.id].append(planned)
    servers: dict[str, Server] = {}
    for server in [point.server for point in points] + [planned.server for planned in evals]:
        servers.setdefault(server.id, server)
    return tuple(Work(server, tuple(points_on[key]), tuple(evals_on[key])) for key, server in servers.items())
