"""The config of a whole run, and its validation."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    Field,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from sweep.analysis.statistics import MIN_REPEATS, StoppingRule
from sweep.config.kinds import TARGET, kind_of
from sweep.config.library import ConfigFiles
from sweep.config.load_settings import LoadBlock, Swept, WorkloadBlock, find_workload_kinds
from sweep.config.schema import Arm, Axes, GridRow, Hardware, Model, Option, Published, Rule, Settings, Words
from sweep.core.errors import UsageError, suggest
from sweep.core.fields import Amount, ConfigBlock, Count, Positive, Several
from sweep.engines import engine_names
from sweep.engines.base import ProfilerTool
from sweep.engines.routers import router_names
from sweep.evals import Eval, eval_kinds, get_eval
from sweep.model.conditions import When
from sweep.model.server import RuntimeKind

URL_NOT_GIVEN = "required"
ENDPOINT = "endpoint"  # stands for the model and the GPU type of a server that is already running
_USUAL = {  # other names are allowed too; these only serve to catch misspellings
    "precision": {"bf16", "fp16", "fp32", "fp8", "mxfp8", "fp4", "mxfp4", "nvfp4", "int8", "int4"},
    "generation": {"ampere", "ada", "hopper", "blackwell", "cdna3", "cdna4", "cpu"},
    "vendor": {"nvidia", "amd", "cpu"},
}
Block = TypeVar("Block", bound=BaseModel)

_SHOULD_BE = {  # by the type of a pydantic error, where its own message would puzzle a user
    "int_.*": "a whole number",
    "float_.*": "a number",
    "bool_.*": "true or false",
    "string_type": "text",
    "tuple_type": "a list",
    "too_long": "a shorter list",
    ".*too_short": "given a value, not left empty",
    "model_type|dict_type": "a mapping of keys to values",
}


class RuntimeSettings(ConfigBlock):
    kind: RuntimeKind
    options: Words = ()


class ClusterSettings(ConfigBlock):
    kind: Literal["local", "ray", "rehearsal"]
    address: str = "auto"
    aliases: dict[str, str] = {}
    virtual_nodes: Annotated[Positive, Field(le=128)] = 1
    nodes: Positive = 1
    attempts: Positive = 3
    wait_s: Amount = 60


class TimeoutSettings(ConfigBlock):
    boot_s: Amount
    router_s: Amount
    stall_s: Amount
    flush_s: Amount
    drain_s: Amount
    stop_s: Amount


class VerdictSettings(ConfigBlock):
    metrics: Several[str]
    margin: Annotated[float, Field(ge=0, lt=1)]
    threshold: Annotated[float, Field(ge=0, lt=1)]
    max_drift: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    max_repeats: Annotated[int, Field(ge=MIN_REPEATS, le=100)]


class TuneSettings(ConfigBlock):
    boots: Annotated[int, Field(ge=2, le=200)] | None = None
    seed: Count = 0
    parallel: Positive | None = None


class DemandSettings(ConfigBlock):
    request_rate: Annotated[Amount, Field(le=1e9)] | None = None


class ProfileSettings(ConfigBlock):
    seconds: Annotated[Amount, Field(le=60)] | None = None
    after_s: Annotated[float, Field(ge=0)] = 5
    tool: ProfilerTool = "torch"


class Config(Swept):
    experiment: str | None = None
    notes: tuple[str, ...] = ()
    model: dict[str, Model] = {}
    hardware: dict[str, Hardware] = {}
    engine: dict[str, Option] = {}
    router: Option
    workload: dict[str, WorkloadBlock] = {}
    eval: dict[str, Eval] = {}
    runtime: RuntimeSettings
    cluster: ClusterSettings

    grid: dict[str, GridRow | None] = {}
    recipe: dict[str, Settings] = {}
    arms: dict[str, Arm] = {}
    axes: Axes = Axes()
    server: Settings = Settings()
    weights: dict[str, str] = {}
    rules: dict[str, Rule | None] = {}
    published: Published | None = None

    load: LoadBlock = LoadBlock()
    prompt_format: Literal["text", "ids"] | None = None
    loadgen: Literal["builtin", "vllm", "sglang"]
    only: dict[str, Several[Any]] = {}
    checks_only: bool

    limits: dict[str, Amount] = {}
    search: bool
    tune: TuneSettings = TuneSettings()
    profile: ProfileSettings = ProfileSettings()
    demand: DemandSettings = DemandSettings()
    gpu_hour_price: dict[str, Amount] = {}
    verdict: VerdictSettings

    url: str | None = None
    tokenizer: str | None = None
    served_model: str | None = None
    api_key: str | None = None
    api_key_env: str | None = None
    gpus: Count | None = None

    results_dir: Annotated[str, Field(min_length=1)] | None = None
    cache_dir: Annotated[str, Field(min_length=1)] | None = None
    refresh_images: bool = False
    refresh_refs: bool = False
    commits: Words = ()
    simulate: bool
    exclusive: bool
    retry_failed: bool
    timeouts: TimeoutSettings
    _url_api: str | None = PrivateAttr(None)
    _repeats_are_auto: bool = PrivateAttr(False)

    @property
    def url_api(self) -> str | None:
        """Is "chat" or "completions" if `url` was given with that route."""
        return self._url_api

    @property
    def stopping_rule(self) -> StoppingRule | None:
        """There is one if the run was given `repeats=auto`. `repeats` is then the maximum."""
        if not self._repeats_are_auto:
            return None
        return StoppingRule(self.verdict.max_repeats, max(self.verdict.threshold, self.verdict.margin))

    @property
    def simulated(self) -> bool:
        return self.simulate or self.cluster.kind == "rehearsal"

    @property
    def rows(self) -> dict[str, GridRow]:
        return {name: row for name, row in self.grid.items() if row is not None}

    @model_validator(mode="wrap")
    @classmethod
    def _note_the_route(cls, data: Any, validated: Callable[[Any], "Config"]) -> "Config":
        config = validated(data)
        if config.url and (route := re.search(r"(/chat)?/completions/*\s*$", data["url"])):
            config._url_api = "chat" if route[1] else "completions"
        return config

    @model_validator(mode="wrap")
    @classmethod
    def _read_auto_repeats(cls, data: Any, validated: Callable[[Any], "Config"]) -> "Config":
        if str(data.get("repeats")).lower() != "auto":
            return validated(data)
        config = validated({**data, "repeats": None})
        config._repeats_are_auto = True
        return config.model_copy(update={"repeats": config.verdict.max_repeats})

    @field_validator("eval", mode="before")
    @classmethod
    def _evals_of_their_kinds(cls, options: Any, info: ValidationInfo) -> Any:
        if not isinstance(options, dict):
            return options
        return {name: _eval_of(f"eval.{name}", option, info.context) for name, option in options.items()}

    @field_validator("url")
    @classmethod
    def _base_url(cls, url: str) -> str:
        if url == URL_NOT_GIVEN:
            return url
        try:
            parts = urlsplit(url.strip())
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:  # a port that is not a number, for example
            usable = False
        if not usable:
            raise ValueError("should look like http://HOST:PORT")
        if parts.username or parts.query:
            raise ValueError("should have no login or query in it. Give a key with api_key_env=NAME")
        path = re.sub(r"(/v1((/chat)?/completions)?)?/*$", "", parts.path, count=1)
        return f"{parts.scheme}://{parts.netloc}{path}"

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: str) -> str:
        if not (key.strip().isascii() and key.strip().isprintable()):
            raise ValueError("should have only printable ASCII characters, because it is sent in a header")
        return key.strip()

    @field_validator("api_key_env")
    @classmethod
    def _names_a_key(cls, variable: str, info: ValidationInfo) -> str:
        """No message quotes the value, which is the key itself if the user's shell has expanded it."""
        if info.data.get("api_key"):
            raise ValueError("cannot be used together with api_key")
        if not (key := os.environ.get(variable, "").strip()):
            raise ValueError("should be the name of an environment variable that is set, without a $")
        cls._fits_a_header(key)
        return variable

    @property
    def key_to_send(self) -> str | None:
        return os.environ[self.api_key_env].strip() if self.api_key_env else self.api_key


def _eval_of(key: str, option: Any, config_dir: Path | None) -> Eval:
    """`_target_` wins over a `kind`, which may come from a bundled file that the user's builds on."""
    settings = dict(option) if isinstance(option, dict) else {}
    target, kind = settings.pop(TARGET, None), str(settings.pop("kind", None) or "").lower()
    if target:
        return validated(kind_of(target, Eval, "eval", config_dir), settings, key)  # type: ignore[type-abstract]
    if kind not in eval_kinds():
        problem = f"{key}.kind: there is no kind '{kind}'" if kind else f"{key}.kind is missing"
        raise UsageError(f"{problem}. {suggest(kind, eval_kinds())} Or name your own class with {TARGET}.")
    return validated(get_eval(kind), settings, key)


def validate(data: Mapping[str, Any], library: ConfigFiles) -> Config:
    config = validated(Config, data, context=library.user_dir)
    loads = {"load": config.load} | {f"grid.{name}.load": row.load for name, row in config.rows.items()}
    find_workload_kinds(config.workload, loads, library.user_dir)
    for engine in config.engine.values():
        if engine.name not in engine_names():
            raise UsageError(f"engine/{engine.name}.yaml needs a module of that name in sweep/engines.")
    if config.router.name not in router_names():
        raise UsageError(f"router.name: sweep/engines/routers has no module named {config.router.name}.")
    names = [each.name for each in config.eval.values()]
    if len(set(names)) < len(names):
        raise UsageError(f"Two evals are named {max(names, key=names.count)}. Give each a name of its own.")
    _check_conditions(config, library)
    return config


def _check_conditions(config: Config, library: ConfigFiles) -> None:
    """Refuses a misspelt condition. It would never hold, so its flags would silently be left out."""
    groups = ("model", "hardware", "engine", "workload")
    known = {group: [*library.options(group), *getattr(config, group)] for group in groups}
    known |= {"row": list(config.grid), "arm": list(config.arms), "router": router_names()}
    in_use = {model.precision for model in config.model.values()}
    in_use |= {word for each in config.hardware.values() for word in (each.generation, each.vendor)}
    for key, when in _conditions(config):
        for name, values in when.given().items():
            usual = _USUAL.get(name, set())
            for value in values:
                unknown = name in known and value not in known[name]
                near = usual and value not in usual | in_use and get_close_matches(value, usual, cutoff=0.8)
                if unknown or near:
                    hint = suggest(value.lower(), known.get(name, usual))
                    raise UsageError(f"{key}.when.{name}: there is no {name} '{value}'. {hint}")


def _conditions(config: Config) -> Iterator[tuple[str, When]]:
    sections: dict[str, Mapping[str, Settings | Eval | Rule | None]] = {
        name: getattr(config, name) for name in ("grid", "recipe", "arms", "eval", "rules")
    }
    for group in ("model", "hardware", "engine"):
        sections |= {f"{group}.{key}.recipe": option.recipe for key, option in getattr(config, group).items()}
    sections["router.recipe"] = config.router.recipe
    for prefix, named in sections.items():
        yield from ((f"{prefix}.{name}", item.when) for name, item in named.items() if item)
    yield "server", config.server.when


def validated(block: type[Block], data: Any, key: str = "", context: Any = None) -> Block:
    """Raises UsageError for wrong data. `key` is where the block stands in the config, as in `eval.eos`."""
    try:
        return block.model_validate(data, context=context)
    except ValidationError as error:
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UsageError("\n".join(explain(problem, block, key) for problem in problems[:3])) from None


def explain(problem: Mapping[str, Any], block: type[BaseModel], above: str = "") -> str:
    """The message for one of pydantic's errors. It names the key as the user would write it."""
    location = [part for part in problem["loc"] if isinstance(part, str) and part != "[key]"]
    key = ".".join(filter(None, [above, *location]))
    if problem["type"] == "extra_forbidden":
        known = _keys_at(block, location[:-1])
        if key in LoadBlock.model_fields:
            return f"Unknown key '{key}'. Did you mean 'load.{key}'?"
        return f"Unknown key '{key}'. {suggest(location[-1], known if '.' in key else [*known, 'exp'])}"
    if problem["type"] == "missing":
        return f"{key} is missing."
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    kind = problem["type"]
    message = next((f"should be {_SHOULD_BE[each]}" for each in _SHOULD_BE if re.match(each, kind)), message)
    shown = isinstance(problem["input"], int | float) or kind in ("literal_error", "int_parsing")
    return f"{key}: {message}" + (f" (got {problem['input']})." if shown else ".")


def _keys_at(kind: Any, location: list[str]) -> list[str]:
    """The keys that are allowed in the block at this place in the config."""
    for part in location:
        is_block = isinstance(kind, type) and issubclass(kind, BaseModel)
        kind = kind.model_fields[part].annotation if is_block else get_args(kind)[1]
        if type(None) in get_args(kind):
            kind = get_args(kind)[0]
    return list(kind.model_fields)
