"""Writes the master config's entry that an srt-slurm recipe would have, so that it can be imported alone."""

from pathlib import Path
from typing import Any

from sweep.inferencex.srt_slurm import SrtRecipe


def entry_for(file: Path, variant: str, recipe: SrtRecipe) -> tuple[dict[str, Any], list[str]]:
    """The entry, and notes on what had to be guessed. Raises ValueError if the recipe says too little."""
    model, benchmark, notes = recipe.model, recipe.benchmark, []
    if not (model.path and model.precision and recipe.resources.gpu_type):
        raise ValueError(
            "it needs a model's path and precision, and a gpu_type. If they come from a master config of "
            "InferenceX's, import its entry there"
        )
    if benchmark.type != "sa-bench" or not (benchmark.isl and benchmark.osl and benchmark.concurrencies):
        raise ValueError("its benchmark should be sa-bench, with an isl, an osl and concurrencies")
    checkpoint = model.path.removeprefix("hf:")
    if "/" not in checkpoint:
        names = [str(recipe_args.get("served-model-name")) for recipe_args in _args(recipe)]
        checkpoint = next((name for name in names if "/" in name), checkpoint)
        notes.append(f"its model {model.path} is a cluster's alias, which is taken to mean {checkpoint}.")
    image = model.container if is_image(model.container) else None
    if not image:
        notes.append(
            f"its container {model.container} is not a registry's image, so it runs in a virtual environment "
            "with a release of our choice. To change that, add runtime=container +server.image=IMAGE."
        )
    levels = benchmark.concurrencies
    line = {
        "worker": {"tp": 1},  # the recipe's own workers replace it
        "conc-list": levels if isinstance(levels, list) else str(levels).split("x"),
        "srt-recipe": f"{file.resolve()}:{variant}",
    }
    entry = {
        "model": checkpoint,
        "image": image,
        "precision": model.precision,
        "runner": recipe.resources.gpu_type,
        "framework": f"dynamo-{recipe.engine.type}"
        if recipe.frontend.type == "dynamo"
        else recipe.engine.type,
        "scenarios": {
            "fixed-seq-len": [{"isl": benchmark.isl, "osl": benchmark.osl, "search-space": [line]}]
        },
    }
    return entry, notes


def is_image(container: str | None) -> bool:
    """The others are aliases of a cluster's srtslurm.yaml, and squashfs files."""
    return bool(container and "/" in container and not container.endswith(".sqsh"))


def _args(recipe: SrtRecipe) -> list[dict[str, Any]]:
    return [role.args or {} for role in recipe.workers.values()]
