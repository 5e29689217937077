"""Writes a first experiment for a checkpoint, from its published recipe if it has one."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweep.config.compose import Library
from sweep.config.run import Config, validate
from sweep.config.schema import Hardware
from sweep.core.command_line import key_of
from sweep.core.errors import UsageError, suggest
from sweep.core.files import absolute
from sweep.core.words import counted
from sweep.engines import get_engine
from sweep.memory.checkpoint import Checkpoint
from sweep.memory.lookup import Checkpoints
from sweep.memory.quantization import quantization_of
from sweep.memory.shape import Unknown
from sweep.plan.cells import contradicts, precision_in_name, served_precision
from sweep.plan.plan import with_local_gpu_type
from sweep.plan.recipe import name_or_folder
from sweep.recipes.base import NoRecipe, PublishedRecipe, identifier, unused
from sweep.recipes.experiment_file import ExperimentFile
from sweep.recipes.rows import Row, RowChooser
from sweep.recipes.screening import caution
from sweep.recipes.sglang_cookbook import cookbook_files, read_sglang_recipe
from sweep.recipes.vllm_recipes import SITE, as_published, is_url, read_vllm_recipe
from sweep.runtimes.registry import DOCKER_HUB, ImageName, expiry_warning

_KEYS = ("hardware", "engine", "runtime", "isl", "osl")
_GPU_LENGTHS, _CPU_LENGTHS = {"isl": 1024, "osl": 1024}, {"isl": 64, "osl": 16}
_ENGINES_IMAGES = ("vllm/", "lmsysorg/")
_NO_RECIPES = "none"
_HUB_WAIT_S = 15  # longer than a plan waits, since all that is written depends on the answer


@dataclass(frozen=True)
class Written:
    warnings: list[str]
    lines: list[str]


def write_experiment(
    name: str, overrides: Sequence[str], recipes: str | None, out: Path, config_dir: Path | None
) -> Written:
    """`name` is a hub name or a folder, and `recipes` a URL or a folder."""
    _check_call(overrides, recipes, out)
    folder = _config_folder(out)
    if config_dir is None and folder and folder.is_dir():
        config_dir = folder
    library, given = Library(config_dir), {key_of(word) for word in overrides}
    config = validate(library.compose(overrides), library)
    hardware = _gpu_type(config, library)
    is_cpu = not hardware.gpus_per_node
    engine = _one(config.engine, "engine").name
    if "engine" not in given and (is_cpu or _is_cookbook(recipes)):  # vLLM's own wheel needs a GPU
        engine = "sglang"

    checkpoint = Checkpoints(wait_s=_HUB_WAIT_S).find(name_or_folder(name))
    try:
        recipe = _published_recipe(recipes, checkpoint.name, engine, hardware)
        source = _printable(f"It starts from the recipe in {recipe.origin}.")
    except NoRecipe as reason:
        if checkpoint.unread:
            raise UsageError(
                f"Nothing is known of {name}: {checkpoint.unread}, and there is no recipe, because {reason}."
            ) from None
        recipe, source = None, f"It starts from {engine}'s defaults. There is no recipe, because {reason}."

    has_images = recipe and all(strategy.image for strategy in recipe.strategies)
    choices = {
        "hardware": _one(config.hardware, "hardware").name,
        "engine": engine,
        "runtime": config.runtime.kind if "runtime" in given else "container" if has_images else "venv",
    } | ({"workload": "brief"} if is_cpu else {})
    model_name = unused(identifier(Path(checkpoint.name).name), library.options("model"))
    model = _model(checkpoint, recipe)
    lengths = _lengths(config, model.get("context"), is_cpu)
    composed = library.compose([f"{group}={option}" for group, option in choices.items()])
    composed |= {"model": {model_name: model | {"name": model_name}}, "load": {"chat_template": True}}
    chooser = RowChooser(library, composed, get_engine(engine), hardware, lengths["isl"], lengths["osl"])
    rows = chooser.from_recipe(recipe) if recipe else chooser.from_defaults(_has_experts(checkpoint))
    if not rows:
        reasons = "".join(f"\n  {row}: {reason}" for row, reason in chooser.refusals.items())
        raise UsageError(f"No layout of {name} can run on {hardware.name}.{reasons}")

    remarks = [*_left_out(recipe, rows, chooser.refusals), *_doubts(rows)]
    left_out = list(dict.fromkeys(map(_printable, remarks)))
    published = None
    if recipe and engine == "vllm":
        used = [each for each in recipe.strategies if any(row.strategy is each for row in rows)]
        published = as_published(recipe, used, checkpoint.name, hardware.name)
    file = ExperimentFile(
        heading=[f"{checkpoint.name} on {hardware.name}. {source}", *left_out],
        model_name=model_name,
        model=model,
        choices=choices,
        lengths=lengths,
        rows=rows,
        spellings=recipe.spellings if recipe else {},
        published=published,
        speculates=any(chooser.engine.speculation(row.flags) for row in rows),
        is_cpu=is_cpu,
        ending=_next_steps(out),
    )
    _create(out, file.text())
    wrote = f"Wrote {out}, with {counted(len(rows), 'row')}: {', '.join(row.name for row in rows)}."
    return Written([*left_out, *dict.fromkeys(_cautions(rows))], [wrote, source, *file.ending])


def _check_call(overrides: Sequence[str], recipes: str | None, out: Path) -> None:
    for key in map(key_of, overrides):
        if key not in _KEYS:
            raise UsageError(
                f"init takes {', '.join(_KEYS)}, and not {key}. Set others in the file that it writes."
            )
    if "hardware" not in map(key_of, overrides):
        raise UsageError(
            f"Name the GPU type with hardware=NAME. {suggest('', Library().options('hardware'))}"
        )
    if out.suffix.lower() != ".yaml" or not re.fullmatch(r"\w[\w.-]*", out.stem):
        raise UsageError(f"--out {out} must be one word that ends in .yaml, so that +exp can find it.")
    if out.stem in Library().options("exp"):
        raise UsageError(f"--out {out} has the name of a bundled experiment. Choose another name.")
    if out.exists():
        raise UsageError(f"{out} exists, and init never replaces a file. Remove it, or choose another name.")
    if recipes not in (None, _NO_RECIPES) and not (is_url(str(recipes)) or absolute(str(recipes)).is_dir()):
        raise UsageError(f"--recipes {recipes} is neither a folder, a URL that starts with http, nor `none`.")


def _one(options: dict[str, Any], group: str) -> Any:
    if len(options) != 1:
        raise UsageError(f"init takes one {group}, because a recipe is for one. Write a file for each.")
    return next(iter(options.values()))


def _gpu_type(config: Config, library: Library) -> Hardware:
    """For `hardware=auto`, this machine's GPUs, under the name by which recipes know them."""
    hardware: Hardware = _one(with_local_gpu_type(config).hardware, "hardware")
    if "auto" not in config.hardware:
        return hardware
    known = library.every_option("hardware").hardware.values()
    name = next((each.name for each in known if each.is_called(hardware.name)), hardware.name)
    return hardware.model_copy(update={"name": name})


def _is_cookbook(recipes: str | None) -> bool:
    return bool(recipes and not is_url(recipes) and cookbook_files(absolute(recipes)))


def _published_recipe(
    recipes: str | None, checkpoint: str, engine: str, hardware: Hardware
) -> PublishedRecipe:
    if recipes == _NO_RECIPES:
        raise NoRecipe("none was asked for")
    if not (recipes or hardware.gpus_per_node):
        raise NoRecipe("recipes are published for GPUs")
    if engine == "sglang" and recipes and not is_url(recipes):
        return read_sglang_recipe(absolute(recipes), checkpoint, hardware)
    if engine == "sglang":
        raise NoRecipe("SGLang's cookbook is read from a checkout of SGLang, and --recipes names none")
    if engine != "vllm" or _is_cookbook(recipes):
        raise NoRecipe(f"--recipes names none that are for {engine}")
    return read_vllm_recipe(recipes or SITE, checkpoint, hardware)


def _model(checkpoint: Checkpoint, recipe: PublishedRecipe | None) -> dict[str, Any]:
    """Its sizes are written down, so that they are checked even where the checkpoint cannot be read."""
    size = checkpoint.file_bytes or checkpoint.index_bytes
    context = checkpoint.text_config.get("max_position_embeddings") or (recipe and recipe.context)
    model = {"checkpoint": checkpoint.name, "precision": _precision(checkpoint, recipe)}
    return model | {
        key: value
        for key, value in {"weights_gb": size and round(size / 1e9, 2), "context": context}.items()
        if isinstance(value, int | float) and value > 0
    }


def _precision(checkpoint: Checkpoint, recipe: PublishedRecipe | None) -> str:
    found = [_stored_precision(checkpoint), recipe and recipe.precision, precision_in_name(checkpoint.name)]
    return next((each for each in found if each and not contradicts(checkpoint.name, each)), "unknown")


def _stored_precision(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.text_config
    if checkpoint.unread:
        return None
    if not checkpoint.is_quantised:
        return served_precision("bf16", {"dtype": config.get("dtype") or config.get("torch_dtype")})
    with suppress(AttributeError, LookupError, TypeError):  # of settings that are not as they usually are
        return identifier(str(quantization_of(config["quantization_config"]).mlp))
    return None


def _has_experts(checkpoint: Checkpoint) -> bool:
    with suppress(Unknown):
        return checkpoint.shape.experts > 0
    return False


def _lengths(config: Config, context: int | None, is_cpu: bool) -> dict[str, int]:
    lengths = {}
    for key, usual in (_CPU_LENGTHS if is_cpu else _GPU_LENGTHS).items():
        given = getattr(config, key) or [min(usual, max(context // 4, 1)) if context else usual]
        if len(given) > 1:
            raise UsageError(f"init takes one {key}, because the users that a cache holds depend on it.")
        lengths[key] = given[0]
    return lengths


def _left_out(recipe: PublishedRecipe | None, rows: Sequence[Row], refusals: dict[str, str]) -> Iterator[str]:
    """That some other layout does not fit is no news, but that a published command cannot run is."""
    if recipe:
        yield from recipe.notes
        yield from (note for row in rows for note in row.strategy.notes)
        published = tuple(strategy.name for strategy in recipe.strategies)
        for row, reason in refusals.items():
            if row.startswith(published):
                yield f"The row {row} is left out. {reason}"


def _doubts(rows: Sequence[Row]) -> Iterator[str]:
    for reason in dict.fromkeys(row.fit.unknown for row in rows if row.fit.unknown):
        names = [row.name for row in rows if row.fit.unknown == reason]
        which = "" if len(names) == len(rows) else f" of {', '.join(names)}"
        yield f"The KV capacity{which} is not known, because {reason}. So the highest concurrency is a guess."
    for row in rows:
        if row.fit.doubt:
            yield f"The row {row.name} may not boot: {row.fit.doubt}."


def _cautions(rows: Sequence[Row]) -> Iterator[str]:
    """All that the recipe has the engine load or run, besides the checkpoint's weights."""
    for row in rows:
        for flag, value in row.flags.items():
            if text := caution(flag, value):
                yield f"The recipe's --{flag} {text}."
        if image := row.strategy.image:
            name = ImageName.parse(image)
            if name.registry != DOCKER_HUB or not name.repository.startswith(_ENGINES_IMAGES):
                yield f"The recipe's image, {image}, is not the engine's own. Run it only if you trust it."
            yield from filter(None, [expiry_warning(image)])


def _config_folder(out: Path) -> Path | None:
    """The `--config-dir` in which `+exp` finds the file, if there is one."""
    parent = out.parent if out.parent.name else out.absolute().parent
    return parent.parent if parent.name == "exp" else None


def _next_steps(out: Path) -> list[str]:
    folder = _config_folder(out)
    selection = shlex.join(["--config-dir", str(folder or "DIR"), f"+exp={out.stem}"])
    first = "look at its commands" if folder else "move it to DIR/exp/, look at its commands"
    return [
        f"Next, {first}, and then run it:",
        f"  python -m sweep plan {selection}",
        f"  python -m sweep {selection}",
    ]


def _printable(text: str) -> str:
    """It may quote a config.json or a file's name, and YAML has more ways than one to end a comment."""
    return "".join(character if character.isprintable() else " " for character in text)


def _create(out: Path, text: str) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror}.") from None
