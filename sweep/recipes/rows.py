"""Chooses the rows of a new experiment. The planner itself says which can boot, and what each one holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sweep.config.compose import Library
from sweep.config.schema import Hardware
from sweep.core.errors import UsageError
from sweep.engines.base import Engine, Layout
from sweep.memory.fit import Fit
from sweep.plan.plan import plan_of
from sweep.recipes.base import PublishedRecipe, SpeculationMode, Strategy, unused

SHORT_CONTEXT = "$(isl + osl + 256)"
_USERS_IF_UNKNOWN = 256
_MAX_USERS = 4096
_MORE_NODES = (2, 4)  # for a model that no one node holds


@dataclass(frozen=True)
class Row:
    name: str
    layout: Layout
    strategy: Strategy  # whose flags it has
    mode: SpeculationMode | None = None
    args: dict[str, Any] = field(default_factory=dict)
    fit: Fit = field(default_factory=Fit)
    capacity: int | None = None  # the requests that its KV cache holds
    batch: int | None = None  # the requests that its engine runs at once

    @property
    def flags(self) -> dict[str, Any]:
        flags = self.strategy.flags | (self.mode.flags if self.mode else {}) | self.args
        return {flag: value for flag, value in flags.items() if value is not None}

    @property
    def sizes(self) -> dict[str, Any]:
        """The keys of its layout that are not at their defaults."""
        usual = vars(Layout())
        return {key: size for key, size in vars(self.layout).items() if key == "tp" or size != usual[key]}

    @property
    def most_users(self) -> int:
        capacity = _USERS_IF_UNKNOWN if self.capacity is None else max(self.capacity, 1)
        return min(capacity, self.batch or _MAX_USERS)


@dataclass
class RowChooser:
    """`config` is the composed experiment, but for its recipe and its grid."""

    library: Library
    config: dict[str, Any]
    engine: Engine
    hardware: Hardware
    isl: int
    osl: int
    refusals: dict[str, str] = field(default_factory=dict)  # by the name of the row

    def from_defaults(self, has_experts: bool) -> list[Row]:
        layouts = [Layout(), Layout(2, 2), Layout(2, 2, dp_attention=True)] if has_experts else [Layout()]
        strategies = [Strategy("default", layout, {}, {}, None) for layout in layouts]
        rows = self._resized(strategies, self._sizes_in_a_node)
        return rows or self._resized(strategies, [n * self.hardware.gpus_per_node for n in _MORE_NODES])

    def from_recipe(self, recipe: PublishedRecipe) -> list[Row]:
        """The published commands, their other sizes, and the first of them with each kind of speculation."""
        published = [Row(strategy.name, strategy.layout, strategy) for strategy in recipe.strategies]
        in_a_node = [row for row in published if row.layout.gpus <= self.hardware.gpus_per_node]
        rows = self._accepted(in_a_node) or self._accepted([row for row in published if row not in in_a_node])
        speculative = self._accepted(list(self._with_each_mode(rows, recipe.modes)))
        others = self._resized(_resizable(in_a_node), self._sizes_in_a_node)
        taken = [row.layout for row in rows]
        # With no prediction, only a published layout is known to work.
        others = [row for row in others if row.layout not in taken and row.capacity]
        named: list[Row] = []
        for row in (*rows, *speculative, *others):
            named.append(replace(row, name=unused(row.name, [earlier.name for earlier in named])))
        return named

    @property
    def _sizes_in_a_node(self) -> list[int]:
        return [2**power for power in range(max(self.hardware.gpus_per_node, 1).bit_length())]

    def _with_each_mode(self, rows: Sequence[Row], modes: Sequence[SpeculationMode]) -> Iterator[Row]:
        if rows and all(self.engine.speculation(row.flags) for row in rows):
            modes = [SpeculationMode("no_speculation", {}), *modes]
        for mode in modes:
            row = next((row for row in rows if not mode.strategies or row.name in mode.strategies), None)
            if row is None:
                continue
            earlier = {flag: None for flag in row.flags if flag.startswith("speculative-")}
            changed = replace(
                row, name=f"{row.name}_{mode.name}", mode=replace(mode, flags=earlier | mode.flags)
            )
            if changed.flags != row.flags:
                yield changed

    def _resized(self, strategies: Sequence[Strategy], sizes: Sequence[int]) -> list[Row]:
        rows = []
        for gpus in sizes:
            for strategy in strategies:
                layout = replace(strategy.layout, tp=gpus, ep=gpus if strategy.layout.ep > 1 else 1)
                if gpus < 2 and (gpus == 0 or strategy.layout.parallelism != "tp"):
                    continue
                row = self._planned(Row(_name_of(layout), layout, strategy))
                if row and row.fit.doubt:  # there may be room for the load, if not for the longest context
                    row = self._planned(replace(row, args={self.engine.context_flag: SHORT_CONTEXT}))
                if row and (row.fit.doubt or row.capacity == 0):
                    self.refusals[row.name] = f"{row.fit.doubt or 'its KV cache cannot hold one request'}."
                elif row:
                    rows.append(row)
        return rows

    def _accepted(self, rows: Sequence[Row]) -> list[Row]:
        return list(filter(None, map(self._planned, rows)))

    def _planned(self, row: Row) -> Row | None:
        settings = {"args": row.flags, "env": row.strategy.env}
        image = {"image": row.strategy.image} if row.strategy.image else {}
        load = {"isl": self.isl, "osl": self.osl, "concurrency": 1}
        try:
            grid = {row.name: row.sizes | settings | image | load}
            plan = plan_of(self.config | {"grid": grid}, [], self.library)
        except UsageError as refusal:
            self.refusals[row.name] = str(refusal)
            return None
        server = plan.works[0].server
        fit, of_a_rank = server.fit, self.engine.batch_limit(server.flags, row.layout)
        batch = of_a_rank and of_a_rank * row.layout.dp_ranks
        return replace(row, fit=fit, capacity=fit.requests(self.isl + self.osl), batch=batch)


def _resizable(published: Sequence[Row]) -> list[Strategy]:
    """The first strategy of each kind of parallelism, if one count of GPUs describes it."""
    found: dict[str, Strategy] = {}
    for row in published:
        layout = row.layout
        has_other_sizes = any(flag.endswith(("parallel-size", "cp-size", "dp-size")) for flag in row.flags)
        if layout.gpus == layout.tp and layout.ep in (1, layout.tp) and not has_other_sizes:
            found.setdefault(layout.parallelism, row.strategy)
    return list(found.values())


def _name_of(layout: Layout) -> str:
    experts = f"_ep{layout.ep}" if layout.ep > 1 else ""
    return f"tp{layout.tp}{experts}{'_dpa' if layout.dp_attention else ''}"
