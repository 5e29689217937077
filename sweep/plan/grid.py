"""Expands cells into points, and gathers the points under their servers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from sweep.engines.base import as_word
from sweep.errors import UsageError, suggest
from sweep.plan.cells import Cell, cells_of
from sweep.plan.config import Config
from sweep.plan.loads import Loads
from sweep.plan.marks import Draft, mark_evals
from sweep.plan.recipe import Recipe
from sweep.plan.refusals import check_load, check_recipe
from sweep.plan.servers import endpoint_server, server_for
from sweep.plan.values import Check, Point, Server, Work, digest

Origins = dict[str, list[str]]
ServersAt = Callable[[int | None], tuple[Server, Server]]  # for a concurrency: the measured, and the checked
_ANY_CONCURRENCY = 1024


class Grid:
    def __init__(self, config: Config, catalog: Config) -> None:
        """`catalog` holds the models and engines that arms may switch to."""
        self.config, self.catalog = config, catalog
        self.origins: dict[str, Origins] = {}  # by recipe_id
        self._servers: dict[tuple[str, int], Server] = {}

    def works(self) -> tuple[Work, ...]:
        drafts = self._distinct_drafts()
        _separate_rows_that_collide(drafts)
        # Before the filter, so that narrowing a run moves no check.
        mark_evals(drafts, self.config.eval.values())
        points: dict[str, list[Point]] = defaultdict(list)
        checks: dict[str, dict[str, Check]] = defaultdict(dict)
        servers: dict[str, Server] = {}
        kept = _filtered(drafts, self.config.only)
        for draft in kept:
            if draft.refusal:
                raise draft.refusal
            if not self.config.checks_only:
                servers[draft.point.server.id] = draft.point.server
                points[draft.point.server.id].append(draft.point)
        kept_points, kept_servers = {d.point.id for d in kept}, {d.point.server.id for d in kept}
        of_the_server = {exam.name for exam in self.config.eval.values() if exam.at == "each_server"}
        for draft in drafts:
            point, verifier = draft.point, draft.verifying_server
            for exam in draft.evals:
                if not (
                    point.server.id in kept_servers if exam.name in of_the_server else point.id in kept_points
                ):
                    continue
                cell_id = digest(point.cell_id, exam.name)
                check = Check(verifier, exam, point.server.recipe_id, cell_id, point.arms)
                servers[verifier.id] = verifier
                checks[verifier.id].setdefault(check.id, check)
        if not servers:
            raise UsageError("checks_only=true leaves nothing to run: no eval applies. Add eval=NAME.")
        return tuple(
            Work(server, tuple(points[key]), tuple(checks[key].values())) for key, server in servers.items()
        )

    def _distinct_drafts(self) -> list[Draft]:
        drafts: dict[str, Draft] = {}
        for cell in cells_of(self.config):
            for draft in self._drafts(cell):
                first = drafts.setdefault(draft.point.id, draft)
                first.refusal = first.refusal or draft.refusal
                if cell.arm_name not in first.arms:
                    first.arms.append(cell.arm_name)
        return list(drafts.values())

    def _drafts(self, listed: Cell) -> Iterator[Draft]:
        cell = self._as_its_arm_runs_it(listed)
        loads = Loads(cell, self.config)
        isl, osl = (None, None) if loads.file else (cell.isl, cell.osl)
        place = [listed.facts[name] for name in ("model", "hardware", "engine", "workload", "tp", "ep")]
        series_id = digest(
            place, cell.layout.dp_attention, isl, osl, loads.file and Path(loads.file.path).name
        )
        if self.config.url:
            servers_at, refusal = self._endpoint(cell), None
        else:
            recipe = Recipe(cell, self.config)
            servers_at, refusal = (
                self._resolver(cell, recipe),
                _refusal(check_recipe, cell, recipe, self.config),
            )
        for load in loads:
            measured, verifying = servers_at(load.concurrency)
            load_refusal = refusal or _refusal(check_load, cell, measured, load)
            for repeat in range(cell.axes.repeats or 1):
                point = Point(
                    server=self._shared(measured, repeat),
                    load=load,
                    workload=cell.workload,
                    isl=isl,
                    osl=osl,
                    grid_row=cell.row_name,
                    series_id=series_id,
                    arms=(),
                    search=loads.search,
                    requests=loads.requests,
                    warmups=loads.warmups,
                    load_overrides=loads.overrides,
                    recipe_family_id=servers_at(_ANY_CONCURRENCY)[0].recipe_id,
                )
                yield Draft(point, cell, self._shared(verifying, 0), [], refusal=load_refusal)

    def _endpoint(self, cell: Cell) -> ServersAt:
        """An engine's own client is installed as that engine would be."""
        client = replace(cell, engine=self.catalog.engine.get(self.config.loadgen, cell.engine))
        endpoint = endpoint_server(client, Recipe(client, self.config), self.config)
        return lambda concurrency: (endpoint, endpoint)

    def _resolver(self, cell: Cell, recipe: Recipe) -> ServersAt:
        length = recipe.settings.get("acceptance_length")

        @cache
        def servers_at(concurrency: int | None) -> tuple[Server, Server]:
            verifying = server_for(cell, recipe, concurrency, self.config)
            self.origins.setdefault(verifying.recipe_id, recipe.origins)
            if not (length and verifying.speculative):
                return verifying, verifying
            fixed = recipe.with_fixed_acceptance(length)
            measured = replace(
                server_for(cell, fixed, concurrency, self.config), fixed_acceptance_length=length
            )
            self.origins.setdefault(measured.recipe_id, fixed.origins)
            return measured, verifying

        return servers_at if recipe.depends_on("concurrency") else lambda concurrency: servers_at(None)

    def _shared(self, server: Server, repeat: int) -> Server:
        key = (server.recipe_id, repeat)
        if key not in self._servers:
            self._servers[key] = replace(server, repeat=repeat) if repeat else server
        return self._servers[key]

    def _as_its_arm_runs_it(self, cell: Cell) -> Cell:
        arm = cell.arm
        if not (arm.engine or arm.checkpoint) or not arm.when.holds(cell.facts):
            return cell
        engines = self.catalog.engine
        if arm.engine and arm.engine not in engines:
            raise UsageError(
                f"arms.{cell.arm_name}.engine: no engine '{arm.engine}'. {suggest(arm.engine, engines)}"
            )
        model = cell.model
        if arm.checkpoint:
            known = [other for other in self.catalog.model.values() if other.checkpoint == arm.checkpoint]
            model = known[0] if known else model.model_copy(update={"checkpoint": arm.checkpoint})
        return replace(cell, model=model, engine=engines[arm.engine] if arm.engine else cell.engine)


def _refusal(check: Callable[..., None], *arguments: object) -> UsageError | None:
    """It is raised only for a point that `only` keeps."""
    try:
        check(*arguments)
    except UsageError as error:
        return error
    return None


def _separate_rows_that_collide(drafts: list[Draft]) -> None:
    """Rows with one layout and workload share a series, unless they differ at the same concurrency."""
    places = Counter((d.point.cell_id, d.point.server.repeat, arm) for d in drafts for arm in d.arms)
    crowded = {cell_id for (cell_id, _, _), count in places.items() if count > 1}
    colliding = {draft.point.series_id for draft in drafts if draft.point.cell_id in crowded}
    for draft in drafts:
        point = draft.point
        if point.series_id in colliding:
            draft.point = replace(
                point, series_id=digest(point.series_id, point.grid_row, draft.cell.isl, draft.cell.osl)
            )


def _filtered(drafts: list[Draft], only: dict[str, tuple[Any, ...]]) -> list[Draft]:
    for draft in drafts:
        draft.point = replace(draft.point, arms=tuple(draft.arms), evals=tuple(draft.evals))
    for name, wanted in only.items():
        known = drafts[0].point.columns()
        if name not in known:
            raise UsageError(f"only.{name}: there is no such column. {suggest(name, known)}")
        values = [_words(draft.point.columns()["arms" if name == "arm" else name]) for draft in drafts]
        words = _words(list(wanted))
        drafts = [draft for draft, value in zip(drafts, values, strict=True) if value & words]
        if not drafts:
            left = ", ".join(sorted(set().union(*values))[:12])
            raise UsageError(f"only.{name}={','.join(sorted(words))} matches no point. It can be: {left}.")
    return drafts


def _words(value: Any) -> set[str]:
    items = value if isinstance(value, list) else [value]
    return {as_word(item).removesuffix(".0") for item in items}
