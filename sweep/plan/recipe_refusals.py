"""Finds the servers that cannot work, before any GPU is taken."""

from collections.abc import Iterator

from sweep.config.formula import Formula
from sweep.config.run import Config
from sweep.engines.base import Rendezvous, as_word
from sweep.plan.cells import Cell
from sweep.plan.precision import contradicts, precision_in_name
from sweep.plan.recipe import Recipe
from sweep.plan.servers import worker_gpus

_PRECISION_RULE = "precision_as_named"
_NEEDS_RUNTIME = {"image": "runtime=container", "requirements": "runtime=venv"}


def recipe_problems(cell: Cell, recipe: Recipe, config: Config) -> Iterator[str]:
    yield from _broken_rules(cell, recipe, config)
    yield from _layout_problems(cell, recipe)
    yield from _precision_problems(cell, config)
    kind = config.runtime.kind
    in_use = {"host": None, "venv": "requirements"}.get(kind, "image")
    layers = {"server": config.server, f"arms.{cell.arm_name}": cell.arm, "axes": cell.combination.layer}
    for name, runtime in _NEEDS_RUNTIME.items():
        for key, layer in layers.items():
            if name != in_use and name in layer.model_fields_set and not (in_use and getattr(layer, in_use)):
                yield f"{key}.{name} has no effect with runtime={kind}. Remove it, or use {runtime}."


def _precision_problems(cell: Cell, config: Config) -> Iterator[str]:
    """A name can mislead, so this is turned off as a rule is."""
    if _PRECISION_RULE in config.rules:
        return
    checkpoint, precision = cell.model.checkpoint, cell.model.precision
    for name in filter(None, (checkpoint, config.weights.get(checkpoint))):
        if contradicts(name, precision):
            yield (
                f"{name} would be labelled precision={precision}, but its name says "
                f"{precision_in_name(name)}. Correct the precision or, if the name is wrong, add "
                f"+rules.{_PRECISION_RULE}=null."
            )


def _layout_problems(cell: Cell, recipe: Recipe) -> Iterator[str]:
    layout, gpus, weights_gb = cell.layout, worker_gpus(cell, recipe), cell.model.weights_gb
    memory_gb, gpus_per_node = cell.hardware.memory_gb, cell.hardware.gpus_per_node
    where = f"{cell}" if cell.role == "aggregated" else f"{cell}, {cell.role}"
    if recipe.impossible:
        yield f"{where}: {recipe.impossible}."
    # vLLM divides the experts among the dp ranks, so only SGLang's ranks each hold a whole copy.
    holding = gpus // layout.dp if cell.engine.name == "sglang" else gpus
    if weights_gb and memory_gb and gpus and weights_gb > holding * memory_gb:
        yield f"{where}: the weights ({weights_gb:g} GB) do not fit in {holding} GPUs of {memory_gb:g} GB."
    if gpus <= gpus_per_node:
        return
    if gpus % gpus_per_node:
        size = f"tp={gpus}" if gpus == layout.tp else f"a worker's count of GPUs ({gpus})"
        yield f"{where}: {size} spans nodes, so it must be a multiple of a node's {gpus_per_node} GPUs."
    try:
        recipe.engine.rank_flags(layout, Rendezvous(0, -(-gpus // gpus_per_node), "", 0))
    except ValueError as error:
        yield f"{where}: {error}."


def _broken_rules(cell: Cell, recipe: Recipe, config: Config) -> Iterator[str]:
    for name, rule in config.rules.items():
        if rule is None or not rule.when.holds(cell.facts) or (rule.unless and rule.unless.holds(cell.facts)):
            continue
        wanted = dict(recipe.engine.canonical(flag, value) for flag, value in rule.args.items())
        if all(_is(recipe.flags.get(flag), value) for flag, value in wanted.items()):
            sources = "".join(f" --{flag} comes from {recipe.origins[f'--{flag}'][-1]}." for flag in wanted)
            yield f"{cell}: {rule.reason}{sources} To try it anyway, add rules.{name}=null."


def _is(value: object, wanted: object) -> bool:
    return not isinstance(value, Formula) and as_word(value).lower() == as_word(wanted).lower()
