"""Finds the servers that cannot work, before any GPU is taken."""

from collections.abc import Iterator

from sweep.engines.base import as_word
from sweep.plan.cells import Cell
from sweep.plan.config import Config
from sweep.plan.formula import Formula
from sweep.plan.recipe import Recipe

_NEEDS_RUNTIME = {"image": "runtime=container", "requirements": "runtime=venv"}


def recipe_problems(cell: Cell, recipe: Recipe, config: Config) -> Iterator[str]:
    yield from _broken_rules(cell, recipe, config)
    tp, weights_gb = cell.layout.tp, cell.model.weights_gb
    memory_gb, gpus_per_node = cell.hardware.memory_gb, cell.hardware.gpus_per_node
    if weights_gb and memory_gb and gpus_per_node and weights_gb > tp * memory_gb:
        yield f"{cell}: the weights ({weights_gb:g} GB) do not fit in {tp} GPUs of {memory_gb:g} GB."
    if tp > gpus_per_node > 0 and tp % gpus_per_node:
        yield f"{cell}: tp={tp} spans nodes, so it must be a multiple of a node's {gpus_per_node} GPUs."
    kind = config.runtime.kind
    in_use = {"host": None, "venv": "requirements"}.get(kind, "image")
    layers = {"server": config.server, f"arms.{cell.arm_name}": cell.arm, "axes": cell.combination.layer}
    for name, runtime in _NEEDS_RUNTIME.items():
        for key, layer in layers.items():
            if name != in_use and name in layer.model_fields_set and not (in_use and getattr(layer, in_use)):
                yield f"{key}.{name} has no effect with runtime={kind}. Remove it, or use {runtime}."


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
