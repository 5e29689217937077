"""Reads the JSON that vllm-project/recipes renders, from its site or from a folder with the same layout."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import httpx
from msgspec import Struct, field

from sweep.config.schema import Hardware, Published, PublishedCommand
from sweep.core.errors import UsageError
from sweep.core.files import absolute
from sweep.core.json_records import convert, in_units
from sweep.core.redact import hide_text
from sweep.engines import get_engine
from sweep.engines.base import as_word
from sweep.recipes.base import MAX_FILE_BYTES, NoRecipe, PublishedRecipe, Strategy, is_named
from sweep.recipes.screening import HUB_NAME, shown

SITE = "https://recipes.vllm.ai"
_TIMEOUT_S = 10
_MAX_STRATEGIES = 16
_LINK = re.compile(r"(/\w[\w.-]*)+\.json", re.ASCII)  # which cannot leave the site or the folder
_SPECULATION = "spec_decoding"

T = TypeVar("T")


class _Listed(Struct):
    hf_id: str


class _Profile(Struct):
    brand: str = ""
    generation: str | list[str] = ""


class _Rendering(Struct):
    strategy: str = "recommended"
    variant: str = "default"
    deploy_type: str = "single_node"
    argv: list[str | int | float] = []
    head_argv: list[str | int | float] = []
    env: dict[str, str | int | float | bool] = {}
    docker_image: str | None = None
    companions: list[Any] = []
    alternatives: dict[str, str] = {}
    hardware_profile: _Profile = field(default_factory=_Profile)


class _Feature(Struct):
    """Also one of a feature's modes, and what either has for some GPUs."""

    args: list[str | int | float] | None = None
    modes: dict[str, "_Feature"] = {}
    hardware_overrides: dict[str, "_Feature"] = {}
    hardware: dict[str, str] = {}
    variants: list[str] = []
    strategies: list[str] = []


class _Meta(Struct):
    derived_from: str | None = None
    tasks: list[str] = []


class _Facts(Struct):
    context_length: int | None = None


class _Variant(Struct):
    precision: str | None = None


class _Model(Struct):
    meta: _Meta = field(default_factory=_Meta)
    model: _Facts = field(default_factory=_Facts)
    variants: dict[str, _Variant] = {}
    features: dict[str, _Feature] | None = None


class _Site:
    def __init__(self, place: str) -> None:
        self._url = place.rstrip("/") if is_url(place) else None
        self._folder = absolute(place)
        if not self._url and (self._folder / "scripts/build-recipes-api.mjs").exists():
            self._folder /= "public"
            if not (self._folder / "models.json").exists():
                raise UsageError(
                    f"{place} is a checkout whose recipes are not rendered yet. "
                    "In it, run: npm install js-yaml && node scripts/build-recipes-api.mjs"
                )
        self.name = hide_text(self._url) if self._url else str(self._folder)

    def read(self, link: str, kind: type[T]) -> T | None:
        """None if there is no such file."""
        if not _LINK.fullmatch(link):
            raise NoRecipe(f"its link '{shown(link)}' does not lead to a file of {self.name}")
        try:
            content = self._download(link) if self._url else _read(self._folder / link[1:])
            if content is None:
                return None
            if len(content) > MAX_FILE_BYTES:
                raise ValueError(f"it holds more than {in_units(MAX_FILE_BYTES)}")
            return convert(json.loads(content), kind)
        except (OSError, ValueError, RecursionError) as error:
            raise NoRecipe(f"{self.name}{link} cannot be read ({shown(error)})") from None

    def _download(self, link: str) -> bytes | None:
        """It follows no redirect, so that only the address that the user gave is contacted."""
        try:
            with httpx.stream("GET", f"{self._url}{link}", timeout=_TIMEOUT_S) as reply:
                if reply.status_code == httpx.codes.NOT_FOUND:
                    return None
                if reply.status_code != httpx.codes.OK:
                    raise ValueError(f"HTTP {reply.status_code}")
                content = b""
                for block in reply.iter_bytes():
                    content += block
                    if len(content) > MAX_FILE_BYTES:
                        break
                return content
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise NoRecipe(f"{self.name} cannot be reached ({shown(error) or 'no answer'})") from None


def is_url(place: str) -> bool:
    return place.startswith(("http://", "https://"))


def read_vllm_recipe(place: str, checkpoint: str, hardware: Hardware) -> PublishedRecipe:
    site = _Site(place)
    name = _published_name(site, checkpoint)
    model = site.read(f"/{name}.json", _Model) or _Model()
    link = f"/{name}/hw/{hardware.name}.json"
    recommended = site.read(link, _Rendering)
    if recommended is None:
        raise NoRecipe(f"{site.name} has no command for {name} on {hardware.name}")
    if model.meta.tasks == ["embedding"]:
        raise UsageError(f"{name} is an embedding model, and only models that generate text can be measured.")
    variant = model.variants.get(recommended.variant) or model.variants.get("default") or _Variant()
    parent = model.meta.derived_from
    recipe = PublishedRecipe(
        get_engine("vllm"),
        origin=site.name + link,
        checkpoint=name,
        name=parent if parent and HUB_NAME.fullmatch(parent) else name,
        variant=shown(recommended.variant),
        is_only_variant=not parent and len(model.variants) == 1,
        precision=variant.precision if re.fullmatch(r"[a-z0-9]+", variant.precision or "") else None,
        context=model.model.context_length,
    )
    renderings = {recommended.strategy: recommended}
    for strategy, other in list(recommended.alternatives.items())[:_MAX_STRATEGIES]:
        if strategy.startswith(("single_node", "multi_node")):
            try:
                renderings[strategy] = site.read(other, _Rendering) or _Rendering()
            except NoRecipe as reason:
                recipe.leave_out(f"The strategy {shown(strategy)}", reason)
    refusal = None
    for strategy, rendering in renderings.items():
        try:
            env = {variable: as_word(value) for variable, value in rendering.env.items()}
            recipe.add_strategy(strategy, _flag_words(rendering, name), env, rendering.docker_image)
        except ValueError as reason:
            refusal = refusal or reason
            recipe.leave_out(f"The strategy {shown(strategy)}", shown(reason))
    if not recipe.strategies:
        raise NoRecipe(f"{recipe.origin} cannot be used: {shown(refusal)}")
    if feature := (model.features or {}).get(_SPECULATION):
        _add_modes(recipe, feature, _gpu_keys(hardware, recommended.hardware_profile))
    return recipe


def as_published(
    recipe: PublishedRecipe, strategies: Sequence[Strategy], checkpoint: str, hardware: str
) -> Published:
    """What an experiment keeps of its recipe, so that the winner can be compared with it."""
    commands = {}
    for strategy in strategies:
        flags = {recipe.spellings.get(flag, flag): value for flag, value in strategy.flags.items()}
        words = recipe.engine.flag_words({**recipe.engine.layout_flags(strategy.layout), **flags})
        commands[strategy.name] = PublishedCommand(flags=tuple(words), env=strategy.env)
    return Published(
        recipe=recipe.name,
        variant=recipe.variant,
        is_only_variant=recipe.is_only_variant,
        checkpoint=checkpoint,
        hardware=hardware,
        strategies=commands,
    )


def _published_name(site: _Site, checkpoint: str) -> str:
    """Goes by the site's index, so that the name of a private model is not sent to it."""
    index = site.read("/models.json", list[_Listed])
    names = [checkpoint] if index is None else [listed.hf_id for listed in index]
    found = sorted({name for name in names if HUB_NAME.fullmatch(name) and is_named(checkpoint, name)})
    if checkpoint in found:
        return checkpoint
    if len(found) > 1:
        raise NoRecipe(f"{checkpoint} could be {' or '.join(found)}")
    if not found:
        raise NoRecipe(f"{site.name} has none for {checkpoint}")
    return found[0]


def _flag_words(rendering: _Rendering, checkpoint: str) -> list[str]:
    if rendering.deploy_type not in ("single_node", "multi_node") or rendering.companions:
        raise ValueError("it needs processes besides the engine")
    argv = list(map(as_word, rendering.argv or rendering.head_argv))
    if argv[:2] != ["vllm", "serve"] or len(argv) < 3:
        raise ValueError("it has no command that begins with `vllm serve`")
    if not is_named(checkpoint, argv[2]):
        raise ValueError(f"its command serves another checkpoint, {argv[2]}")
    return argv[3:]


def _gpu_keys(hardware: Hardware, profile: _Profile) -> list[str]:
    """The names under which a recipe may speak of this GPU, from the most exact one."""
    generations = [profile.generation] if isinstance(profile.generation, str) else profile.generation
    generation = next(filter(None, generations), hardware.generation)
    return [hardware.name, generation, profile.brand.lower() or hardware.vendor, "default"]


def _add_modes(recipe: PublishedRecipe, feature: _Feature, gpu_keys: list[str]) -> None:
    """No rendering has a feature that is off by default, so its flags are taken from the model's file."""
    for name, mode in (feature.modes or {"speculative": feature}).items():
        is_unsupported = any(mode.hardware.get(key) == "unsupported" for key in gpu_keys)
        if is_unsupported or (mode.variants and recipe.variant not in mode.variants):
            continue
        own = next((mode.hardware_overrides[key] for key in gpu_keys if key in mode.hardware_overrides), mode)
        args = mode.args if own.args is None else own.args
        recipe.add_mode(name, list(map(as_word, args or ())), feature.strategies)


def _read(path: Path) -> bytes | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return file.read(MAX_FILE_BYTES + 1)
