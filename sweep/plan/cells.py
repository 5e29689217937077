"""Lists the grid's cells: one for each model, GPU type, engine, workload, row, lengths, axes and arm."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

from sweep.config.load_settings import Swept, WorkloadBlock
from sweep.config.run import Config
from sweep.config.schema import Arm, GridRow, Hardware, Model, Option, Sizes
from sweep.core.errors import UsageError
from sweep.engines.base import WORKER_ROLES, Layout, Role
from sweep.engines.routers import NATIVE, get_router
from sweep.engines.routers.base import Router
from sweep.plan.axes import Combination, combinations

MAX_POINTS = 100_000
_TOO_LARGE = f"The grid has more than {MAX_POINTS:,} points, which is the limit. Split it into several runs."


@dataclass(frozen=True)
class Cell:
    """One grid row for one arm, at one pair of lengths. Each concurrency, rate and repeat makes a point."""

    model: Model
    hardware: Hardware
    engine: Option
    workload: str
    row_name: str
    row: GridRow
    swept: Swept
    load: WorkloadBlock
    isl: int
    osl: int
    arm_name: str
    arm: Arm
    combination: Combination
    router_name: str
    role: Role  # whose view this is; as listed, it is the role that makes the output tokens

    @property
    def is_worker(self) -> bool:
        return self.role in WORKER_ROLES

    @cached_property
    def sizes(self) -> Sizes:
        """The role's sizes, as the axes leave them. The router sees those of the decode workers."""
        role = "prefill" if self.role == "prefill" else "decode"
        block: Sizes | None = getattr(self.row, role)
        return self.combination.resized(block or self.row, f"{role}." if block else "")

    @property
    def layout(self) -> Layout:
        return self.sizes.layout

    @cached_property
    def router(self) -> Router | None:
        """An engine's own router is left out where it would have only one worker."""
        if self.router_name == NATIVE and not self.row.prefill and self.sizes.replicas == 1:
            return None
        try:
            return get_router(self.router_name, self.engine.name)
        except ValueError as error:
            raise UsageError(f"grid.{self.row_name}: {error}.") from None

    def for_each_role(self) -> list["Cell"]:
        if self.router is None:
            return [self]
        roles: list[Role] = ["prefill", "decode", "router"] if self.row.prefill else ["aggregated", "router"]
        if self.router.discovery_command:
            roles.append("discovery")
        return [replace(self, role=role) for role in roles]

    @property
    def place(self) -> tuple[object, ...]:
        """Equal for the cells that differ only in their arm and their axis values."""
        options = (self.model.name, self.hardware.name, self.engine.name, self.workload)
        return (*options, self.row_name, self.isl, self.osl)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """The values that the conditions under `when` are compared with."""
        return {
            "model": self.model.name,
            "precision": self.model.precision,
            "hardware": self.hardware.name,
            "generation": self.hardware.generation,
            "vendor": self.hardware.vendor,
            "engine": self.engine.name,
            "workload": self.workload,
            "row": self.row_name,
            "arm": self.arm_name,
            "role": self.role,
            "router": self.router_name,
            "replicas": self.sizes.replicas,
            "parallelism": self.layout.parallelism,
            **vars(self.layout),
            "isl": self.isl,
            "osl": self.osl,
        }

    def __str__(self) -> str:
        return f"{self.model.name} on {self.hardware.name} with {self.engine.name}, row {self.row_name}"


def arms_of(config: Config) -> dict[str, Arm]:
    """The first arm is the baseline. If there is only one, the unchanged recipe is added as its baseline."""
    if len(config.arms) > 1 or "baseline" in config.arms:
        return config.arms
    return {"baseline": Arm(), **config.arms}


def cells_of(config: Config) -> list[Cell]:
    groups = {name: getattr(config, name) for name in ("model", "hardware", "engine", "workload")}
    for name, options in groups.items():
        if not options:
            raise UsageError(f"No {name} is chosen. Add {name}=NAME, or set it in the experiment.")
    _require_rows_for_the_axes(config)
    cells, points = [], 0
    for cell in _candidates(config, groups.values()):
        swept = cell.swept
        loads = 1 if config.search else len(swept.concurrency or [None])
        points += loads * len(swept.request_rate or [None]) * (swept.repeats or 1)
        if points > MAX_POINTS:
            raise UsageError(_TOO_LARGE)
        cells.append(cell)
    if not cells:
        chosen = ", ".join(f"{name}={'/'.join(options)}" for name, options in groups.items())
        raise UsageError(f"No row of the grid applies to {chosen}. Check each row's `when`.")
    for name, options in groups.items():
        used = {cell.facts[name] for cell in cells}
        if unused := [option.name for option in options.values() if option.name not in used]:
            raise UsageError(f"{name}={unused[0]} has no rows, because every row's `when` leaves it out.")
    return cells


def _require_rows_for_the_axes(config: Config) -> None:
    are_split = [row.prefill is not None for row in config.rows.values()] or [False]
    for axis in config.axes.choices:
        if axis.startswith(("prefill.", "decode.")) and not any(are_split):
            raise UsageError(f"axes.{axis} cannot apply, because no row has prefill and decode.")
        if axis == "replicas" and all(are_split):
            raise UsageError(
                "axes.replicas names no role. Use axes.prefill.replicas or axes.decode.replicas."
            )


def _candidates(config: Config, groups: Iterable[dict[str, Any]]) -> Iterator[Cell]:
    arms = arms_of(config)
    rows = config.rows or {"default": GridRow()}
    options: list[Iterable[Any]] = [*(group.values() for group in groups), rows.items()]
    for model, hardware, engine, workload, (row_name, row) in product(*options):
        swept = _swept(config, row)
        load = _load_settings(config, workload, row, swept)
        lengths = (swept.isl or [load.isl], swept.osl or [load.osl])
        if prod(map(len, [*lengths, *config.axes.choices.values()])) > MAX_POINTS:
            raise UsageError(_TOO_LARGE)
        role: Role = "decode" if row.decode else "aggregated"
        place = (model, hardware, engine, workload.name, row_name, row, swept, load)
        for isl, osl, combination, arm in product(*lengths, combinations(config.axes), arms):
            cell = Cell(*place, isl, osl, arm, arms[arm], combination, config.router.name, role)
            if row.when.holds(cell.facts):
                yield cell


def _swept(config: Config, row: GridRow) -> Swept:
    everywhere = {name: value for name, value in config.given().items() if name in Swept.model_fields}
    values = {name: value for name, value in row.given().items() if name in Swept.model_fields}
    if "request_rate" in everywhere:
        values.pop("concurrency", None)  # or else the row's concurrency would cap the rate
    return Swept.model_construct(**values | everywhere)


def _load_settings(config: Config, workload: WorkloadBlock, row: GridRow, swept: Swept) -> WorkloadBlock:
    """The workload, overridden by the row's `load`, then the top-level `load`, then the short keys."""
    short = {name: getattr(swept, name) for name in ("num_requests", "warmup_requests")}
    short["prompt_format"] = config.prompt_format
    given = {name: value for name, value in short.items() if value is not None}
    settings = workload.overridden_by(row.load, config.load).model_copy(update=given)
    asked = {*row.load.given(), *config.load.given(), *given}
    if (config.search or config.tune.boots) and _may_be_steady(config, settings, asked):
        return settings.model_copy(update={"measure": "steady", "num_requests": None})
    return settings


def _may_be_steady(config: Config, settings: WorkloadBlock, asked: set[str]) -> bool:
    """A file may run out before a point is steady, and a count or a time that the user gave is kept."""
    is_decided = (
        "measure" in settings.given() or settings.duration_s or asked & {"num_requests", "requests_per_user"}
    )
    return config.loadgen == "builtin" and not (settings.file or is_decided or config.simulated)
