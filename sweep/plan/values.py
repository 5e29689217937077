"""What planning produces. Everything downstream works from these frozen values."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from sweep.engines.base import Layout
from sweep.redact import hide_argv, hide_text, hide_values

RuntimeKind = Literal["host", "venv", "container", "docker", "podman", "enroot"]
EvalKind = Literal["gsm8k", "canary", "eos", "image"]
TRACE_BLOCK_TOKENS = 512


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def set_fields(value: Any) -> dict[str, Any]:
    """Fields left at their defaults stay out of an id, so that a new field changes no stored id."""
    fields = value.__dataclass_fields__
    return {name: item for name in fields if (item := getattr(value, name)) != fields[name].default}


@dataclass(frozen=True)
class Runtime:
    """Where an engine comes from."""

    kind: RuntimeKind = "host"
    image: str | None = None
    requirements: tuple[str, ...] = ()
    bare_requirements: tuple[str, ...] = ()
    skip_packages: tuple[str, ...] = ()
    source: str | None = None
    mounts: tuple[str, ...] = ()
    options: tuple[str, ...] = ()

    @property
    def in_container(self) -> bool:
        return self.kind not in ("host", "venv")

    @property
    def content(self) -> dict[str, Any]:
        """What decides a result: the image does, the tool that runs it does not."""
        shown: dict[str, Any] = hide_values(set_fields(replace(self, kind="host", options=())))
        return shown


@dataclass(frozen=True)
class Server:
    """One boot. `argv`, `env` and `api_key` hold secrets: show `shown_argv` and `shown_env`."""

    model: str
    tokenizer: str
    served_name: str | None = None
    engine: str | None = None
    precision: str | None = None
    hardware: str | None = None
    layout: Layout | None = None
    gpus: int | None = None
    nodes: int = 1
    argv: tuple[str, ...] = field(default=(), repr=False)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    runtime: Runtime = Runtime()
    repeat: int = 0
    simulated: bool = False
    checkpoints: tuple[str, ...] = ()  # the model and its draft model: hub names or folders
    revision: str | None = None
    context: int | None = None
    prefix_cache: bool = False
    speculative: bool = False
    fixed_acceptance_length: float | None = None
    url: str | None = None  # set for a server that someone else runs
    api_key: str | None = field(default=None, repr=False)

    @cached_property
    def shown_argv(self) -> list[str]:
        return hide_argv(self.argv)

    @cached_property
    def shown_env(self) -> dict[str, str]:
        shown: dict[str, str] = hide_values(self.env)
        return shown

    @cached_property
    def recipe_id(self) -> str:
        """The same for every repeat, and whatever the order of the flags."""
        flags = sorted("\0".join(self.shown_argv).split("\0--"))
        endpoint = self.url and (hide_text(self.url), self.served_name, self.tokenizer, self.gpus)
        return digest(flags, self.shown_env, self.runtime.content, self.hardware, self.simulated, endpoint)

    @cached_property
    def id(self) -> str:
        return digest(self.recipe_id, self.repeat)

    def columns(self) -> dict[str, Any]:
        return {
            "server_id": self.id,
            "recipe_id": self.recipe_id,
            "repeat": self.repeat,
            "model": self.model,
            "precision": self.precision,
            "hardware": self.hardware,
            "engine": self.engine,
            **(asdict(self.layout) if self.layout else dict.fromkeys(("tp", "ep", "dp_attention"))),
            "gpus": self.gpus,
            "nodes": self.nodes,
            "speculative": self.speculative,
            "fixed_acceptance_length": self.fixed_acceptance_length,
            "argv": self.shown_argv,
            "env": self.shown_env,
            "image": self.runtime.image,
            "requirements": hide_argv(self.runtime.requirements),
            "source": self.runtime.source,
            "simulated": self.simulated,
        }


@dataclass(frozen=True)
class Prompt:
    """One request of a user's file: `text` or `messages` (role, content), or a line of a trace."""

    text: str | None = None
    messages: tuple[tuple[str, str], ...] = ()
    output_tokens: int | None = None
    input_tokens: int | None = None
    hash_ids: tuple[int, ...] = ()
    at_ms: float | None = None


@dataclass(frozen=True)
class PromptFile:
    """A user's file, read while planning. It travels inside the plan, so nodes need no shared disk."""

    kind: Literal["prompts", "trace"]
    path: str
    digest: str
    prompts: tuple[Prompt, ...] = field(repr=False, compare=False)
    skipped: int = 0


@dataclass(frozen=True)
class Load:
    """The requests of one point. Lengths are inclusive bounds, in tokens."""

    input_tokens: tuple[int, int] | None  # None where a file decides
    output_tokens: tuple[int, int] | None
    num_requests: int
    concurrency: int | None = None  # None in an open loop with no cap
    warmup_requests: int = 0
    request_rate: float | None = None
    arrival: Literal["poisson", "even"] = "poisson"
    trace_speed: float | None = None  # set to follow a trace's own clock
    api: Literal["completions", "chat"] = "completions"
    prompt_format: Literal["text", "ids"] = "text"
    chat_template: bool = False
    ignore_eos: bool = True
    running_usage: bool = True
    shared_prefix_tokens: int = 0
    shared_prefixes: int = 1
    file: PromptFile | None = None
    seed: int = 0
    goodput: tuple[tuple[str, float], ...] = ()  # (ttft_ms | tpot_ms | e2el_ms, limit)
    max_failed_fraction: float = 0.05
    max_prompt_error: float = 0.1
    loadgen: str = "builtin"
    client_processes: int | None = None

    @cached_property
    def content(self) -> dict[str, Any]:
        """What decides a result. A file counts by its content, not its path."""
        return set_fields(self) | ({"file": self.file.digest} if self.file else {})


@dataclass(frozen=True)
class Search:
    """Finds the highest concurrency from `lowest` to `highest` whose columns stay within `limits`."""

    limits: tuple[tuple[str, float], ...]
    lowest: int
    highest: int


@dataclass(frozen=True)
class Counts:
    """How many requests a point sends: so many for each concurrent user, and at least a number."""

    per_user: int = 0
    at_least: int = 0

    def at(self, concurrency: int | None) -> int:
        return max(self.per_user * (concurrency or 0), self.at_least)


@dataclass(frozen=True)
class Point:
    """One measurement, and one row. With `search`, it stands for the probes that the search will make."""

    server: Server
    load: Load
    workload: str
    isl: int | None
    osl: int | None
    grid_row: str
    series_id: str  # the place in the grid, but for arm, repeat and concurrency
    arms: tuple[str, ...]  # several where arms resolve to the same server
    evals: tuple["Eval", ...] = ()
    search: Search | None = None
    requests: Counts = Counts()
    warmups: Counts = Counts()
    load_overrides: tuple[str, ...] = ()  # the workload, as `+exp=endpoint` takes it
    recipe_family_id: str | None = None  # one for the whole series, also where flags follow the concurrency

    @cached_property
    def id(self) -> str:
        return digest(self.server.id, self.load.content, self.isl, self.osl)

    @cached_property
    def cell_id(self) -> str:
        """Equal for the points that are compared between arms, repeats and runs."""
        return digest(self.series_id, self.load.concurrency, self.load.request_rate)

    def probe(self, concurrency: int) -> "Point":
        count, file = self.requests.at(concurrency), self.load.file
        load = replace(
            self.load,
            concurrency=concurrency,
            num_requests=min(count or len(file.prompts), len(file.prompts)) if file else count,
            warmup_requests=self.warmups.at(concurrency),
        )
        return replace(self, load=load, evals=())

    def columns(self) -> dict[str, Any]:
        return {
            "point_id": self.id,
            "cell_id": self.cell_id,
            "series_id": self.series_id,
            "recipe_family_id": self.recipe_family_id,
            "grid_row": self.grid_row,
            "arm": self.arms[0],
            "arms": list(self.arms),
            **self.server.columns(),
            "workload": self.workload,
            "isl": self.isl,
            "osl": self.osl,
            "concurrency": self.load.concurrency,
            "request_rate": self.load.request_rate,
            "num_requests": self.load.num_requests,
            "warmup_requests": self.load.warmup_requests,
            "chat_template": self.load.chat_template,
            "loadgen": self.load.loadgen,
            "load": json.dumps(self.load.content),
            "search": self.search is not None,
            "evals": [exam.name for exam in self.evals],
        }


@dataclass(frozen=True)
class Eval:
    """An accuracy check's settings."""

    name: str
    kind: EvalKind
    concurrency: int
    protocol: Literal["sglang", "inferencex"] | None = None
    questions: int | None = None  # None asks them all
    floor: float | None = None
    data: str | None = None  # a folder with test.jsonl and train.jsonl, in place of the download
    data_digest: str | None = None

    @property
    def content(self) -> dict[str, Any]:
        """What decides a result. The data counts by its content, not its path."""
        return {key: value for key, value in set_fields(self).items() if key not in ("name", "data")}


@dataclass(frozen=True)
class Check:
    """One eval on one server, and one row of `evals.parquet`."""

    server: Server
    eval: Eval
    vouches_for: str  # a recipe_id; not the server's own where that one has a fixed acceptance length
    cell_id: str
    arms: tuple[str, ...]

    @cached_property
    def id(self) -> str:
        return digest(self.server.id, self.eval.content)

    def columns(self) -> dict[str, Any]:
        return {
            "check_id": self.id,
            "cell_id": self.cell_id,
            "vouches_for": self.vouches_for,
            "arm": self.arms[0],
            "arms": list(self.arms),
            **self.server.columns(),
            "eval": self.eval.name,
            "kind": self.eval.kind,
            "protocol": self.eval.protocol,
            "concurrency": self.eval.concurrency,
            "floor": self.eval.floor,
        }


@dataclass(frozen=True)
class Work:
    """A server and all that is to be done on it."""

    server: Server
    points: tuple[Point, ...]
    checks: tuple[Check, ...] = ()


@dataclass(frozen=True)
class Timeouts:
    """In seconds. None of them limits how long a healthy point may take."""

    boot_s: float = 3600
    stall_s: float = 300
    flush_s: float = 30
    drain_s: float = 120
    stop_s: float = 10
