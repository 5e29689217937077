"""Finds the recipe that a line of a search space names, and its variant for each concurrency."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sweep.engines.base import size_of
from sweep.inferencex.entries import Line, MasterEntry, Space
from sweep.inferencex.srt_slurm import SrtRecipe, read_recipes


def recipes_of(
    entry: MasterEntry, line: Line, folders: Sequence[Path]
) -> list[tuple[Line, SrtRecipe | None]]:
    """The line, split wherever its concurrencies have different recipes. A recipe may not be found."""
    space = line.space
    path, _, selector = (space.recipe_name or "").partition(":")
    file = _find(entry, space, path, folders) if path else None
    if not file:
        return [(line, None)]
    variants = read_recipes(file, selector)
    for recipe in variants.values():
        _require_framework(entry, recipe)
    if not space.is_single_node:
        if len(variants) > 1:
            raise ValueError(f"{space.recipe_name} does not name one variant")
        return [(line, recipe) for recipe in variants.values()]
    found: list[tuple[Line, SrtRecipe | None]] = []
    for concurrency in space.concurrencies:
        names = [name for name, recipe in variants.items() if _serves(recipe, space, concurrency)]
        if len(names) != 1:
            raise ValueError(
                f"one variant of {path} should have the sizes, speculation and offload of its line with "
                f"tp {space.tp} at concurrency {concurrency}, but {' and '.join(names) or 'none'} "
                f"{'do' if names else 'does'}"
            )
        found.append((line._replace(space=replace(space, conc_list=[concurrency])), variants[names[0]]))
    return found


def _find(entry: MasterEntry, space: Space, path: str, folders: Sequence[Path]) -> Path | None:
    """InferenceX keeps its recipes in `kept`, and copies the multi-node ones over srt-slurm's `recipes`."""
    kept = f"benchmarks/{'single' if space.is_single_node else 'multi'}_node/srt-slurm-recipes"
    places = (Path(kept, entry.srt_recipe_dir, path.removeprefix("recipes/")), Path(path))
    return next(filter(Path.is_file, (folder / place for place in places for folder in folders)), None)


def _require_framework(entry: MasterEntry, recipe: SrtRecipe) -> None:
    engine, frontend = recipe.engine.type, recipe.frontend.type
    if frontend not in ("dynamo", engine, f"{engine}-router"):
        raise ValueError(f"its router is {frontend}, and only Dynamo and each engine's own can be run")
    if engine != entry.engine:
        raise ValueError(f"its recipe is for {engine}, and its framework is {entry.framework}")


def _serves(recipe: SrtRecipe, space: Space, concurrency: int) -> bool:
    """InferenceX's rule: a variant agrees with the line, and names this point if it names one at all."""
    labels, role = recipe.client_env, recipe.workers.get("aggregated")
    point = {"CONC": str(concurrency), "KV_OFFLOADING": space.kv_offloading}
    if not role or any(str(labels.get(name, value)) != value for name, value in point.items()):
        return False
    # A point that has stopped drafting may keep its label.
    is_speculative = recipe.speculates or labels.get("SPEC_DECODING", "none") != "none"
    if is_speculative != (space.spec_decoding != "none"):
        return False
    flags = recipe.flags(role.args)
    written: tuple[Any, ...]
    if recipe.engine.type == "vllm":
        tp, dp, dcp = (
            size_of(flags, f"{kind}-parallel-size") for kind in ("tensor", "data", "decode-context")
        )
        written = (tp * dp, dp > 1, bool(flags.get("enable-expert-parallel")), dcp)
        return written == (space.tp, space.dp_attn, space.ep > 1, space.dcp_size)
    has_dp_attention = bool(flags.get("enable-dp-attention")) or size_of(flags, "attn-dp-size") > 1
    written = (size_of(flags, "tp"), has_dp_attention, size_of(flags, "ep-size"))
    return written == (space.tp, space.dp_attn, space.ep)
