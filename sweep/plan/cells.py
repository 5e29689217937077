"""Lists the grid's cells: one for each model, GPU type, engine, workload, row, lengths, axes and arm."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

from sweep.analysis.names import own_axes
from sweep.config.formula import as_written
from sweep.config.load_settings import Swept, WorkloadBlock, concurrencies_for
from sweep.config.run import Config
from sweep.config.schema import Arm, Axes, GridRow, Hardware, Model, Option, Settings, Sizes
from sweep.core.errors import UsageError, suggest
from sweep.core.redact import HIDDEN, hide_values
from sweep.engines.base import WORKER_ROLES, Layout, Role, as_word
from sweep.engines.routers import NATIVE, get_router
from sweep.engines.routers.base import Router
from sweep.model.conditions import When
from sweep.plan.refs import MERGE_BASE

MAX_POINTS = 100_000
_TOO_LARGE = f"The grid has more than {MAX_POINTS:,} points, which is the limit. Split it into several runs."
_PRECISION = re.compile(r"(?:mx|nv)?fp(?:4|8|16|32)|bf16|int[48]")
_SCHEMES = {"awq": "int4", "gptq": "int4", "w4a16": "int4", "w8a8": "int8"}
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
UNQUANTISED = frozenset(_DTYPES.values())


@dataclass(frozen=True)
class Combination:
    """One value for each axis.

    An axis is named `args.FLAG`, `env.NAME`, `image`, `ref` or `replicas`. One role's axes start with its
    name, as `prefill.replicas` and `decode.args.FLAG` do.
    """

    values: dict[str, Any]
    shown: tuple[tuple[str, str], ...]  # each axis and its value as text, with secrets hidden

    @cached_property
    def layer(self) -> Settings:
        return self.layer_of("")

    def layer_of(self, prefix: str) -> Settings:
        """The settings of the axes whose names start with `prefix`."""
        settings: dict[str, Any] = {"args": {}, "env": {}}
        for axis, value in self._under(prefix).items():
            section, _, name = axis.partition(".")
            if section in Settings.model_fields:
                settings[section] = settings[section] | {name: value} if name else value
        return Settings.model_construct(**settings)

    def shown_for(self, *, is_split: bool) -> tuple[tuple[str, str], ...]:
        """The values that apply to a server that has prefill and decode workers, or to one that does not."""
        return tuple(own_axes(dict(self.shown), is_split=is_split).items())

    def resized(self, sizes: Sizes, prefix: str) -> Sizes:
        changes = {axis: value for axis, value in self._under(prefix).items() if axis in Sizes.model_fields}
        return sizes.model_copy(update=changes) if changes else sizes

    def _under(self, prefix: str) -> dict[str, Any]:
        return {
            axis.removeprefix(prefix): value for axis, value in self.values.items() if axis.startswith(prefix)
        }

    def __str__(self) -> str:
        return " ".join(f"axes.{name}={value}" for name, value in self.shown)


def combinations(axes: Axes) -> Iterator[Combination]:
    """With no axes there is one combination, which changes nothing."""
    for chosen in product(*(_labelled(axis, values) for axis, values in axes.choices.items())):
        yield Combination(
            {axis: value for axis, value, _ in chosen}, tuple((a, text) for a, _, text in chosen)
        )


def _labelled(axis: str, values: tuple[Any, ...]) -> Iterator[tuple[str, Any, str]]:
    """Values that look the same once their secrets are hidden are numbered."""
    for number, value in enumerate(values, 1):
        text = as_word(hide_values(as_written(value), axis))
        yield axis, value, f"{text} #{number}" if HIDDEN in text else text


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
    concurrencies: tuple[int, ...] = ()  # those of `swept`, with each formula worked out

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
        """An engine's own router is left out where it would have only one worker, unless `routed` is set."""
        has_one_worker = not self.row.prefill and self.sizes.replicas == 1
        if self.router_name == NATIVE and has_one_worker and not self.row.routed:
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
    """The first arm is the baseline. If there is only one, the unchanged recipe is added as its baseline.

    If that one arm is a commit, its baseline is the recipe at that commit's merge base.
    """
    if len(config.arms) > 1 or "baseline" in config.arms:
        return config.arms
    baseline = Arm()
    for arm in config.arms.values():
        if arm.ref and not arm.engine and MERGE_BASE not in arm.ref:
            source = {"source": arm.source} if arm.source else {}
            baseline = Arm.model_validate({"ref": arm.ref + MERGE_BASE, **source})
            baseline = baseline.model_copy(update={"when": arm.when})
    return {"baseline": baseline, **config.arms}


def cells_of(config: Config) -> list[Cell]:
    groups = {name: getattr(config, name) for name in ("model", "hardware", "engine", "workload")}
    for name, options in groups.items():
        if not options:
            raise UsageError(f"No {name} is chosen. Add {name}=NAME, or set it in the experiment.")
    _require_rows_for_the_axes(config)
    cells, points = [], 0
    for cell in _candidates(config, groups.values()):
        swept = cell.swept
        loads = len(cell.concurrencies or [None]) * len(swept.request_rate or [None])
        points += (1 if config.search else loads) * (swept.repeats or 1)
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
                yield _with_concurrencies(cell, config)


def _with_concurrencies(cell: Cell, config: Config) -> Cell:
    values = cell.swept.concurrency or ()
    if not any(isinstance(value, str) for value in values):
        return replace(cell, concurrencies=tuple(map(int, values)))
    if config.url and not config.gpus:
        raise UsageError("concurrency is a formula of gpus, so give the endpoint's number with gpus=N.")
    workers = [each.sizes for each in cell.for_each_role() if each.is_worker]
    gpus = config.gpus if config.url else sum(sizes.replicas * sizes.layout.gpus for sizes in workers)
    return replace(cell, concurrencies=concurrencies_for(values, gpus or 1))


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


def with_arm_applied(cell: Cell, catalog: Config, notes: list[str]) -> Cell:
    """`catalog` holds the models and engines that an arm may switch to. Warnings are added to `notes`."""
    arm, engines = cell.arm, catalog.engine
    if not (arm.engine or arm.checkpoint or arm.precision) or not arm.when.holds(cell.facts):
        return cell
    if arm.engine and arm.engine not in engines:
        hint = suggest(arm.engine, engines)
        raise UsageError(f"arms.{cell.arm_name}.engine: there is no engine '{arm.engine}'. {hint}")
    model = _model_of(cell, catalog, notes)
    return replace(
        cell,
        model=model.model_copy(update={"precision": arm.precision}) if arm.precision else model,
        engine=engines[arm.engine] if arm.engine else cell.engine,
        arm=arm.model_copy(update={"when": When()}),  # it held for the cell as listed, and may not any more
    )


def _model_of(cell: Cell, catalog: Config, notes: list[str]) -> Model:
    """A checkpoint that has no file of its own borrows the recipe of the cell's model."""
    checkpoint, model = cell.arm.checkpoint, cell.model
    if not checkpoint or checkpoint == model.checkpoint:
        return model
    if known := [other for other in catalog.model.values() if other.checkpoint == checkpoint]:
        return known[0]
    named = precision_in_name(checkpoint) if contradicts(checkpoint, model.precision) else None
    precision = cell.arm.precision or named or model.precision
    if not (cell.arm.precision or precision_in_name(checkpoint) or precision in UNQUANTISED):
        raise UsageError(
            f"arms.{cell.arm_name}.checkpoint: {checkpoint} has no model file, and its name does not say "
            f"that it is {precision} like {model.checkpoint}. Set arms.{cell.arm_name}.precision."
        )
    if not cell.arm.precision:
        origin = "from its name" if precision_in_name(checkpoint) else f"like {model.checkpoint}"
        notes.append(
            f"arms.{cell.arm_name}.checkpoint: {checkpoint} has no model file, so it is labelled "
            f"{precision}, {origin}. If that is wrong, set arms.{cell.arm_name}.precision."
        )
    return model.model_copy(update={"checkpoint": checkpoint, "precision": precision, "weights_gb": None})


def served_precision(precision: str, flags: Mapping[str, Any]) -> str:
    """Both engines convert weights to `--quantization` or `--dtype` as they load them, unless quantised."""
    if precision not in UNQUANTISED:
        return precision
    return precision_in_name(str(flags.get("quantization"))) or _DTYPES.get(
        str(flags.get("dtype")), precision
    )


def precision_in_name(checkpoint: str) -> str | None:
    """`Qwen/Qwen3-8B-FP8` is `fp8`, and `Qwen/Qwen3-8B-AWQ` is `int4`. Most names do not say."""
    words = re.findall(r"[a-z0-9]+", checkpoint.rstrip("/").rpartition("/")[2].lower())
    named = [word for word in words if _PRECISION.fullmatch(word)]
    return next(iter([*named, *(_SCHEMES[word] for word in words if word in _SCHEMES)]), None)


def contradicts(checkpoint: str, precision: str) -> bool:
    """Whether the name gives another precision. `fp4` agrees with `nvfp4`, and `awq` with a name in AWQ."""
    named = precision_in_name(checkpoint)
    if named is None or precision in checkpoint.lower():
        return False
    return not (named.endswith(precision) or precision.endswith(named))
