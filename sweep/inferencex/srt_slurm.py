"""Finds and reads the srt-slurm recipes that InferenceX's multi-node entries name."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from sweep.config.library import read_yaml
from sweep.core.errors import UsageError
from sweep.core.json_records import convert

# InferenceX keeps some recipes here, and copies them over srt-slurm's own `recipes` folder.
_INFERENCEX_RECIPES = "benchmarks/multi_node/srt-slurm-recipes"
_Count = Annotated[int, Meta(ge=0)]
_Mapping = dict[str, Any]


class Resources(Struct):
    prefill_workers: _Count = 0
    decode_workers: _Count = 0
    agg_workers: _Count = 0


class Backend(Struct):
    type: str = "sglang"
    connector: str | None = None
    sglang_config: dict[str, _Mapping | None] = {}  # by role
    vllm_config: dict[str, _Mapping | None] = {}
    prefill_environment: _Mapping = {}
    decode_environment: _Mapping = {}
    aggregated_environment: _Mapping = {}
    kv_events_config: Any = None


class Frontend(Struct):
    type: str = "dynamo"
    enable_multiple_frontends: bool = True
    args: _Mapping | None = None
    env: _Mapping | None = None


class Dynamo(Struct):
    install: bool = True
    version: str | None = None
    wheel: str | None = None
    request_plane: str = "tcp"


class Benchmark(Struct):
    req_rate: Annotated[float, Meta(gt=0)] | None = None
    random_range_ratio: float = 0.8
    num_prompts_mult: _Count = 10
    num_warmup_mult: _Count = 2
    use_chat_template: bool = True
    custom_tokenizer: str | None = None
    env: _Mapping | None = None


class SrtRecipe(Struct):
    """The keys of a recipe that decide what is measured, with srt-slurm's defaults."""

    resources: Resources
    backend: Backend
    frontend: Frontend = field(default_factory=Frontend)
    dynamo: Dynamo = field(default_factory=Dynamo)
    benchmark: Benchmark = field(default_factory=Benchmark)
    setup_script: str | None = None


def find_recipe(name: str, folders: Sequence[Path]) -> SrtRecipe | None:
    """`name` is a path such as `recipes/h200/8k1k.yaml`, perhaps with a colon and a variant after it.

    Raises ValueError for a recipe that is there but cannot be read.
    """
    path, _, variant = name.partition(":")
    places = (f"{_INFERENCEX_RECIPES}/{path.removeprefix('recipes/')}", path)
    files = (folder / place for place in places for folder in folders)
    if not (file := next(filter(Path.is_file, files), None)):
        return None
    try:
        return convert(_variant(read_yaml(file), variant), SrtRecipe)
    except UsageError as error:
        raise ValueError(str(error).removesuffix(".")) from None
    except ValueError as error:
        raise ValueError(f"in {file}, {error}") from None


def _variant(content: _Mapping, name: str) -> Any:
    """A file may hold a `base` recipe and overrides of it. A `zip_override` has a list for each value."""
    if "base" not in content and not name:
        return content
    zipped = re.fullmatch(r"(zip_override_.+)\[(\d+)\]", name)
    key = zipped[1] if zipped else name
    if key not in content or "base" not in content or (key.startswith("zip_") and not zipped):
        raise ValueError(f"'{name}' does not name one variant")
    return _merged(content["base"], _slice(content[key], int(zipped[2])) if zipped else content[key])


def _slice(values: Any, index: int) -> Any:
    if isinstance(values, dict):
        return {key: _slice(value, index) for key, value in values.items()}
    if not isinstance(values, list):
        return values
    if len(values) != 1 and index >= len(values):
        raise ValueError(f"there is no variant number {index}")
    return values[index % len(values)]


def _merged(base: Any, override: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    merged = base | {key: _merged(base.get(key), value) for key, value in override.items()}
    return {key: value for key, value in merged.items() if value is not None}
