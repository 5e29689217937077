"""Reads the cookbook in a checkout of SGLang. Its files are JavaScript, and are never run."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sweep.config.schema import Hardware
from sweep.engines import get_engine
from sweep.recipes.base import MAX_FILE_BYTES, NoRecipe, PublishedRecipe, is_named
from sweep.recipes.javascript import CODE, exported
from sweep.recipes.screening import HUB_NAME, shown

_FOLDERS = ("docs/src/snippets/configs", "docs_new/src/snippets/configs", "src/snippets/configs", ".")
# The keys under which the cookbook looks up a cell's checkpoint and image, in its order.
_MODEL_KEYS = ("hw|variant|quant", "variant|quant", "hw|quant", "quant", "hw", "default")
_IMAGE_KEYS = ("hw|variant|quant", "variant|quant", "hw|quant|strategy", "hw|quant", "hw")
_DEFAULT_IMAGE = "lmsysorg/sglang:dev"


def cookbook_files(checkout: Path) -> list[Path]:
    """There are none if the folder is no cookbook."""
    found = (sorted((checkout / folder).glob("*/*.jsx")) for folder in _FOLDERS)
    return next(filter(None, found), [])


def read_sglang_recipe(checkout: Path, checkpoint: str, hardware: Hardware) -> PublishedRecipe:
    files = cookbook_files(checkout)
    reason = f"the cookbook in {checkout} has none for {checkpoint} on {hardware.name}"
    for path in files:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            continue
        text = path.read_text("utf-8", errors="replace")
        if not any(is_named(checkpoint, name) for name in HUB_NAME.findall(text)):
            continue
        try:
            if recipe := _recipe(_mapping(exported(text, "config")), str(path), checkpoint, hardware):
                return recipe
        except ValueError as error:
            reason = f"{shown(path.name)} cannot be used: {shown(error)}"
    raise NoRecipe(reason if files else f"{checkout} is not a checkout of SGLang with its cookbook")


def _recipe(
    config: Mapping[Any, Any], origin: str, checkpoint: str, hardware: Hardware
) -> PublishedRecipe | None:
    if CODE in (config.get("cells"), config.get("modelNames")):
        raise ValueError("its cells or its models' names are computed")
    recipe, refusal = None, None
    for cell in map(_mapping, _list(config.get("cells"))):
        match = _mapping(cell.get("match"))
        model = _looked_up(config.get("modelNames"), _MODEL_KEYS, match) or ""
        if match.get("hw") != hardware.name or not is_named(checkpoint, model) or cell.get("redirect"):
            continue
        if recipe is None:
            recipe = PublishedRecipe(get_engine("sglang"), origin, shown(model))
            _add_modes(recipe, config, match)
        choices = [str(value) for key, value in match.items() if key not in ("hw", "variant", "quant")]
        name = "_".join(choice for choice in choices if choice != "single") or "recommended"
        try:
            layers = [cell, *_default_overlays(config, recipe)]
            words = [word for layer in layers for word in _flag_words(layer)]
            env = dict(line.partition("=")[::2] for layer in layers for line in _texts(layer, "env"))
            image = _looked_up(config.get("dockerImages"), _IMAGE_KEYS, match) or _DEFAULT_IMAGE
            recipe.add_strategy(name, words, env, image)
        except ValueError as reason:
            refusal = refusal or reason
            recipe.leave_out(f"The strategy {shown(name)}", shown(reason))
    if recipe is None:
        return None
    if refusal and not recipe.strategies:
        raise refusal
    if any("speculative-algorithm" in strategy.flags for strategy in recipe.strategies):
        recipe.modes.clear()  # its own strategies are the choice
    return recipe


def _default_overlays(config: Mapping[Any, Any], recipe: PublishedRecipe) -> Iterator[Mapping[Any, Any]]:
    """A page may have further rows of options, which add to whichever cell is chosen."""
    for row in map(_mapping, _list(config.get("overlayDims"))):
        for option in map(_mapping, _list(row.get("options"))):
            if option.get("id") != row.get("default") or not (option.get("flags") or option.get("env")):
                continue
            if "showWhen" in row or CODE in option.values():
                recipe.leave_out(f"The page's option {shown(row.get('id'))}", "its script decides on it")
            else:
                yield option


def _add_modes(recipe: PublishedRecipe, config: Mapping[Any, Any], match: Mapping[Any, Any]) -> None:
    feature = _mapping(_mapping(config.get("playgroundFeatures")).get("speculative"))
    for option in map(_mapping, _list(feature.get("options"))):
        if not any(_may_hold(option.get(key), match) for key in ("disable", "hide")):
            try:
                recipe.add_mode(str(option.get("id")), _flag_words(option))
            except ValueError as reason:
                recipe.leave_out(f"The speculation mode {shown(option.get('id'))}", shown(reason))


def _may_hold(condition: Any, match: Mapping[Any, Any]) -> bool:
    """A condition such as `{hw: ["mi355x"]}`. One of any other form is taken to hold."""
    if not (condition and isinstance(condition, dict)):
        return bool(condition)
    return all(match.get(key) in values for key, values in condition.items() if isinstance(values, list))


def _looked_up(table: Any, keys: tuple[str, ...], match: Mapping[Any, Any]) -> str | None:
    for key in keys:
        value = _mapping(table).get("|".join(str(match.get(part, part)) for part in key.split("|")))
        if isinstance(value, str):
            return value
    return None


def _flag_words(block: Mapping[Any, Any]) -> list[str]:
    return [word for line in _texts(block, "flags") for word in shlex.split(line)]


def _texts(block: Mapping[Any, Any], key: str) -> list[str]:
    lines = block.get(key, [])
    if CODE in block or not (isinstance(lines, list) and all(isinstance(line, str) for line in lines)):
        raise ValueError(f"a script computes its {key}")
    return lines


def _mapping(value: Any) -> Mapping[Any, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
