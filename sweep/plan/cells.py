"""The grid's cells: every model x card x engine x workload x row x lengths that its conditions allow."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

from sweep.engines.base import Layout
from sweep.errors import UsageError
from sweep.plan.config import Config
from sweep.plan.schema import Arm, Axes, GridRow, Hardware, LoadSettings, Model, Option, Workload

MOST_POINTS = 100_000


@dataclass(frozen=True)
class Cell:
    """One row for one arm, at one pair of lengths. Concurrency, rate and repeats are still to come."""

    model: Model
    hardware: Hardware
    engine: Option
    workload: str
    row_name: str
    row: GridRow
    axes: Axes
    load: LoadSettings
    isl: int
    osl: int
    arm_name: str
    arm: Arm

    @property
    def layout(self) -> Layout:
        return Layout(self.row.tp, self.row.ep, self.row.dp_attention)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What conditions are tested against."""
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
            "parallelism": self.layout.parallelism,
            **vars(self.layout),
            "isl": self.isl,
            "osl": self.osl,
        }

    def __str__(self) -> str:
        return f"{self.model.name} on {self.hardware.name} with {self.engine.name}, row {self.row_name}"


def arms_of(config: Config) -> dict[str, Arm]:
    """The first is the baseline. A lone arm is compared with the recipe as it stands."""
    if len(config.arms) > 1 or "baseline" in config.arms:
        return config.arms
    return {"baseline": Arm(), **config.arms}


def cells_of(config: Config) -> list[Cell]:
    groups = {name: getattr(config, name) for name in ("model", "hardware", "engine", "workload")}
    for name, options in groups.items():
        if not options:
            raise UsageError(f"No {name} is chosen. Add {name}=NAME, or set it in the experiment.")
    cells, points = [], 0
    for cell in _candidates(config):
        axes = cell.axes
        loads = 1 if config.search else len(axes.concurrency or [None])
        points += loads * len(axes.request_rate or [None]) * (axes.repeats or 1)
        if points > MOST_POINTS:
            raise UsageError(f"The grid has over {MOST_POINTS:,} points, which is the limit. Split it up.")
        cells.append(cell)
    if not cells:
        chosen = ", ".join(f"{name}={'/'.join(options)}" for name, options in groups.items())
        raise UsageError(f"No row of the grid applies to {chosen}: see each row's `when`.")
    for name, options in groups.items():
        used = {cell.facts[name] for cell in cells}
        for option in options.values():
            if option.name not in used:
                raise UsageError(
                    f"{name}={option.name} has no rows: each row of the grid is scoped to others."
                )
    return cells


def _candidates(config: Config) -> Iterator[Cell]:
    arms = arms_of(config)
    rows = config.rows or {"default": GridRow()}
    for model, hardware, engine, workload, (row_name, row) in product(
        config.model.values(),
        config.hardware.values(),
        config.engine.values(),
        config.workload.values(),
        rows.items(),
    ):
        axes = _axes(config, row)
        load = _load_settings(config, workload, row, axes)
        lengths = (axes.isl or [load.isl], axes.osl or [load.osl])
        if prod(map(len, lengths)) > MOST_POINTS:
            raise UsageError(f"The grid has over {MOST_POINTS:,} points, which is the limit. Split it up.")
        for isl, osl, (arm_name, arm) in product(*lengths, arms.items()):
            cell = Cell(
                model, hardware, engine, workload.name, row_name, row, axes, load, isl, osl, arm_name, arm
            )
            if row.when.holds(cell.facts):
                yield cell


def _axes(config: Config, row: GridRow) -> Axes:
    everywhere = {name: value for name, value in config.given().items() if name in Axes.model_fields}
    values = {name: value for name, value in row.given().items() if name in Axes.model_fields}
    if "request_rate" in everywhere:
        values.pop("concurrency", None)  # a rate is capped only by a concurrency that is given with it
    return Axes.model_construct(**values | everywhere)


def _load_settings(config: Config, workload: Workload, row: GridRow, axes: Axes) -> LoadSettings:
    shortcuts = {
        "num_requests": axes.num_requests,
        "warmup_requests": axes.warmup_requests,
        "prompt_format": config.prompt_format,
    }
    given = {name: value for name, value in shortcuts.items() if value is not None}
    return workload.model_copy(update=row.load.given() | config.load.given() | given)
