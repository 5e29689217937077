"""Reads srt-slurm's recipes. Those of schema 1 are rewritten in the layout of schema 2."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from sweep.config.library import read_yaml
from sweep.core.errors import UsageError
from sweep.core.json_records import convert
from sweep.engines import get_engine
from sweep.engines.base import Flags
from sweep.inferencex.formats import require_known_keys, unknown_format

_Count = Annotated[int, Meta(ge=0)]
_Mapping = dict[str, Any]
_ROLES = {"prefill": "prefill", "decode": "decode", "agg": "aggregated"}  # their names, and ours
# These keys are about the Slurm job and its monitoring, and leave the servers as they are.
_JOB_KEYS = {
    *("name", "slurm", "sbatch_directives", "srun_options", "infra", "health_check", "output", "identity"),
    *("observability", "telemetry", "profiling", "reporting", "enable_config_dump", "post_eval"),
    *("container_mounts", "extra_mount", "critical", "restart", "gpu_type", "dp_launch_mode"),
    *("set_visible_devices", "set_cuda_visible_devices"),
}


class Model(Struct):
    path: str | None = None
    container: str | None = None
    precision: str | None = None


class Resources(Struct):
    gpu_type: str | None = None
    gpus_per_node: Annotated[int, Meta(gt=0)] = 8
    spread_workers: bool = False


class Backend(Struct):
    """The key `engine`."""

    type: str = "sglang"
    connector: str | None = None
    mooncake_kv_store: Any = None
    allow_prefill_decode_colocation: bool = False
    allow_prefill_decode_colocation_across_nodes: bool = False
    vllm_serve_binary: str = "vllm"


class Role(Struct):
    nodes: _Count | Literal["colocate"] | None = None
    workers: _Count = 1
    gpus: _Count | None = None
    args: _Mapping | None = None
    env: _Mapping | None = None
    container: str | None = None
    kv_events: Any = None
    sidecar: bool | None = None
    mooncake_store_config: Any = None


class Frontend(Struct):
    type: str = "dynamo"
    enable_multiple_frontends: bool = True
    args: _Mapping | None = None
    env: _Mapping | None = None
    worker_selection: Any = None


class DynamoSource(Struct):
    pypi: str | None = None
    wheel: str | None = None


class Dynamo(Struct):
    install: bool = True
    source: DynamoSource | None = None
    version: str | None = None  # schema 1 has this and the next in place of `source`
    wheel: str | None = None
    request_plane: str = "tcp"
    sidecar: bool = False

    @property
    def release(self) -> str | None:
        source = self.source or DynamoSource()
        return source.pypi or source.wheel or self.version or self.wheel


class Benchmark(Struct):
    type: str | None = None
    isl: int | None = None
    osl: int | None = None
    concurrencies: list[int] | str | int | None = None  # text is such as 4x8
    req_rate: Annotated[float, Meta(gt=0)] | None = None
    random_range_ratio: float = 0.8
    num_prompts_mult: _Count = 10
    num_warmup_mult: _Count = 2
    use_chat_template: bool = True
    custom_tokenizer: str | None = None
    env: _Mapping | None = None


class Service(Struct):
    name: str = ""
    type: str = "generic"
    enabled: bool = True


class SrtRecipe(Struct):
    """The keys of a recipe that decide what is measured, with srt-slurm's defaults."""

    roles: dict[str, Role]
    engine: Backend
    schema: int = 1
    model: Model = field(default_factory=Model)
    resources: Resources = field(default_factory=Resources)
    frontend: Frontend = field(default_factory=Frontend)
    dynamo: Dynamo = field(default_factory=Dynamo)
    benchmark: Benchmark = field(default_factory=Benchmark)
    environment: _Mapping | None = None  # every worker's, and it overrides a role's own
    services: list[Service] = []
    setup_script: str | None = None
    host_setup: Any = None

    @property
    def workers(self) -> dict[str, Role]:
        """The roles that run, under our names for them. The last one makes the output tokens."""
        given = {ours: self.roles[theirs] for theirs, ours in _ROLES.items() if theirs in self.roles}
        running = {name: role for name, role in given.items() if role.workers}
        if "prefill" in running and "decode" in running:
            return {name: running[name] for name in ("prefill", "decode")}
        if "aggregated" not in running:
            raise ValueError("its recipe needs prefill and decode workers, or aggregated ones")
        return {"aggregated": running["aggregated"]}

    @property
    def client_env(self) -> _Mapping:
        return self.benchmark.env or {}

    def flags(self, written: Flags | None) -> dict[str, Any]:
        """srt-slurm leaves out a flag that is false, where we would write `--no-FLAG` for vLLM."""
        given = (flag for flag in (written or {}).items() if flag[1] is not False and flag[1] is not None)
        flags = dict(get_engine(self.engine.type).canonical(*flag) for flag in given)
        if "speculative-algo" in flags:  # SGLang takes it as an abbreviation, and we must see that it drafts
            flags["speculative-algorithm"] = flags.pop("speculative-algo")
        return flags

    def sizes(self, role: Role) -> dict[str, Any]:
        """One worker's layout, in the keys of a grid row."""
        return get_engine(self.engine.type).sizes(self.flags(role.args))

    @property
    def speculates(self) -> bool:
        engine = get_engine(self.engine.type)
        return any(engine.speculation(self.flags(role.args)) for role in self.workers.values())


def is_recipe(content: _Mapping) -> bool:
    return bool(content.keys() & {"schema", "base", "roles", "backend"})


def read_recipes(file: Path, selector: str = "") -> dict[str, SrtRecipe]:
    """The variants that the selector names. With none, they are all of the file's, as in `srtctl apply`.

    A plain file has one recipe, whose name is empty. Raises ValueError for one that cannot be read.
    """
    try:
        content = read_yaml(file)
        return {name: _recipe(variant, content) for name, variant in _selected(content, selector).items()}
    except UsageError as error:
        raise ValueError(str(error).removesuffix(".")) from None
    except ValueError as error:
        raise ValueError(f"in {file}, {error}") from None


def _selected(content: _Mapping, selector: str) -> _Mapping:
    if "base" not in content and not selector:
        return {"": content}
    variants = dict(_variants(content)) if "base" in content else {}
    if selector == "base" or (not selector and not variants):
        return {"base": content.get("base")}
    named = {name: each for name, each in variants.items() if selector in ("", name, name.partition("[")[0])}
    if named:
        return named
    if (zipped := re.fullmatch(r"(zip_override_.+)\[(\d+)\]", selector)) and zipped[1] in content:
        raise ValueError(f"there is no variant number {zipped[2]}")
    raise ValueError(f"'{selector}' does not name one variant")


def _variants(content: _Mapping) -> Iterator[tuple[str, Any]]:
    """An `override` is one change to the `base`. A `zip_override` has a list for each value."""
    for key, changes in content.items():
        if str(key).startswith("override_"):
            yield key, _merged(content["base"], changes or {})
        elif str(key).startswith("zip_override_"):
            lengths = set(_lengths(changes))
            if not lengths or 0 in lengths or len(lengths - {1}) > 1:
                raise ValueError(f"the lists of {key} should have one length")
            for index in range(max(lengths)):
                yield f"{key}[{index}]", _merged(content["base"], _slice(changes, index))


def _lengths(values: Any) -> list[int]:
    if isinstance(values, dict):
        return [length for value in values.values() for length in _lengths(value)]
    return [len(values)] if isinstance(values, list) else []


def _slice(values: Any, index: int) -> Any:
    if isinstance(values, dict):
        return {key: _slice(value, index) for key, value in values.items()}
    return values[index % len(values)] if isinstance(values, list) else values


def _merged(base: Any, override: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    merged = base | {key: _merged(base.get(key), value) for key, value in override.items()}
    return {key: value for key, value in merged.items() if value is not None}


def _recipe(variant: Any, file: _Mapping) -> SrtRecipe:
    content = convert(variant, _Mapping, "the recipe")
    schema = content.get("schema", file.get("schema", 2 if "roles" in content else 1))
    if str(schema) not in ("1", "2"):
        raise unknown_format(f"the recipe has schema {schema}")
    content = _with_one_engine(content) if "roles" in content else _as_schema_2(content)
    require_known_keys(content, SrtRecipe, "the recipe", _JOB_KEYS)
    if content["engine"].get("type", "sglang") in ("vllm", "sglang"):  # the others are refused by name
        require_known_keys(content["engine"], Backend, "the recipe's engine", _JOB_KEYS)
        for name, role in content["roles"].items():
            if name not in _ROLES:
                raise unknown_format(f"the recipe has the role {name}")
            require_known_keys(role, Role, f"the role {name}", {*_JOB_KEYS, "engine"})
    return convert(content | {"schema": schema}, SrtRecipe)


def _with_one_engine(content: _Mapping) -> _Mapping:
    """An engine is a name or a mapping, and stands at the top or in every role."""
    roles = convert(content["roles"], dict[str, _Mapping], "roles")
    written = [
        content.get("backend"),
        content.get("engine"),
        *(role.get("engine") for role in roles.values()),
    ]
    engine: _Mapping = {}
    for each in filter(None, written):
        keys = {"type": each} if isinstance(each, str) else convert(each, _Mapping, "engine")
        if any(engine.get(key, value) != value for key, value in keys.items()):
            raise ValueError("its roles have different engines, and a deployment has one")
        engine |= keys
    return {key: value for key, value in content.items() if key != "backend"} | {"engine": engine}


def _as_schema_2(content: _Mapping) -> _Mapping:
    """Schema 1 spreads each role over `resources` and `backend`."""
    rest = dict(content)
    if "backend" not in rest:
        raise unknown_format("the recipe has neither roles nor a backend")
    backend = dict(convert(rest.pop("backend"), _Mapping, "backend"))
    resources = convert(rest.get("resources", {}), _Mapping, "resources")
    configs = [backend.pop(key, None) for key in ("vllm_config", "sglang_config")]
    args = convert(configs[0] or configs[1] or {}, _Mapping, "the backend's config")
    kv_events = backend.pop("kv_events_config", None)
    roles = {}
    for theirs, ours in _ROLES.items():
        nodes = resources.get(f"{theirs}_nodes")
        roles[theirs] = {
            "nodes": "colocate" if nodes == 0 else nodes,
            "workers": resources.get(f"{theirs}_workers") or 0,
            "args": args.get(ours),
            "env": backend.pop(f"{ours}_environment", None),
            "kv_events": kv_events,
        }
    return rest | {"engine": backend, "roles": roles}
