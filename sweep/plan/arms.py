"""Gives a cell the engine, checkpoint and precision that its arm names."""

from dataclasses import replace

from sweep.config.run import Config
from sweep.config.schema import Model
from sweep.core.errors import UsageError, suggest
from sweep.model.conditions import When
from sweep.plan.cells import Cell
from sweep.plan.precision import UNQUANTISED, contradicts, precision_in_name


def as_its_arm_runs_it(cell: Cell, catalog: Config, notes: list[str]) -> Cell:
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
    weights_gb = model.weights_gb if precision == model.precision else None
    return model.model_copy(
        update={"checkpoint": checkpoint, "precision": precision, "weights_gb": weights_gb}
    )
