"""Reads the entries of an InferenceX master config."""

from collections.abc import Collection, Iterator
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from sweep.core.fields import expanded
from sweep.core.json_records import convert
from sweep.engines import engine_names
from sweep.engines.routers import NATIVE
from sweep.inferencex.formats import require_known_keys, unknown_format

_Positive = Annotated[int, Meta(gt=0)]
SCENARIOS = _FIXED, _AGENTIC = "fixed-seq-len", "agentic-coding"
# These keys of a line label InferenceX's results, or steer its jobs and their evals.
_LABELS = ("router", "kv-p2p-transfer", "num-nodes", "power", "require-power", "eval-srt-recipe")


class _Sizes(Struct, rename="kebab"):
    ep: _Positive = 1
    pp: _Positive = 1
    dp_attn: bool = False
    dcp_size: _Positive = 1
    pcp_size: _Positive = 1


class Workers(_Sizes, kw_only=True):
    tp: _Positive
    num_worker: Annotated[int, Meta(ge=0)] = 1
    additional_settings: tuple[str, ...] = ()  # each is NAME=VALUE
    hardware: str | None = None


class _OffloadBackend(Struct):
    name: str


class Space(_Sizes):
    """One line of a `search-space`. It has sizes of its own, a `worker`, or `prefill` and `decode`."""

    tp: _Positive | None = None
    worker: Workers | None = None
    prefill: Workers | None = None
    decode: Workers | None = None
    srt_recipe: str | None = None
    spec_decoding: str = "none"
    kv_offloading: str = "none"
    kv_offload_backend: _OffloadBackend | None = None
    conc_start: _Positive | None = None
    conc_end: _Positive | None = None
    conc_list: list[_Positive] | None = None

    def __post_init__(self) -> None:
        has_range = self.conc_start and self.conc_end and self.conc_start <= self.conc_end
        if not (self.conc_list or has_range):
            raise ValueError("needs a conc-list, or a conc-start and a conc-end that is at least as high")
        if not (self.tp or self.worker or (self.prefill and self.decode and self.prefill.num_worker)):
            raise ValueError("needs a tp, a worker, or a prefill with at least one worker and a decode")
        if self.tp and (self.prefill or self.decode):
            raise ValueError("cannot have a tp beside prefill or decode")

    @property
    def is_single_node(self) -> bool:
        return self.tp is not None

    @property
    def concurrencies(self) -> list[int]:
        return self.conc_list or expanded([f"{self.conc_start}..{self.conc_end}"])

    @property
    def recipe_name(self) -> str | None:
        """A path, perhaps with a colon and a variant after it."""
        return self.srt_recipe or self.additional_settings.get("CONFIG_FILE")

    @property
    def roles(self) -> dict[str, Workers]:
        """Older entries write aggregated workers as prefill workers with no decode workers."""
        if self.worker:
            return {"aggregated": self.worker}
        if not (self.prefill and self.decode):
            sizes = {name: getattr(self, name) for name in ("tp", *_Sizes.__struct_fields__)}
            return {"aggregated": Workers(**sizes)}
        if not self.decode.num_worker:
            return {"aggregated": self.prefill}
        return {"prefill": self.prefill, "decode": self.decode}

    @property
    def additional_settings(self) -> dict[str, str]:
        settings = (setting for workers in self.roles.values() for setting in workers.additional_settings)
        return {name: value for name, _, value in (setting.partition("=") for setting in settings)}


class _Scenario(Struct, rename="kebab"):
    search_space: list[dict[str, Any]]


class _Lengths(Struct, rename="kebab"):
    isl: _Positive
    osl: _Positive
    search_space: list[Space]


class _Sessions(Struct, rename="kebab"):
    search_space: list[Space]
    dram_utilization: Annotated[float, Meta(gt=0, le=1)] = 1


class Line(NamedTuple):
    space: Space
    lengths: dict[str, int]  # `isl` and `osl`, or nothing for sessions
    dram_utilization: float = 1

    @property
    def workload(self) -> str:
        return "inferencex" if self.lengths else "agentx"


class MasterEntry(Struct, rename="kebab"):
    """An entry, in InferenceX's own words: `model` is a checkpoint, and `framework` names the engine."""

    model: str
    runner: str
    precision: str
    framework: str
    scenarios: dict[str, Any]
    image: str | None = None
    model_prefix: str | None = None
    disagg: bool = False
    srt_recipe_dir: str = ""

    def __post_init__(self) -> None:
        self.framework = self.framework.lower()
        self.image = self.image and self.image.replace("#", "/")  # enroot writes a # after the registry

    @property
    def engine(self) -> str:
        return self.framework.removeprefix("dynamo-").removesuffix("-disagg")

    @property
    def router(self) -> str:
        return "dynamo" if self.framework.startswith("dynamo-") else NATIVE

    @property
    def gpu_type(self) -> str:
        return self.runner.lower().removeprefix("cluster:").partition("-")[0]

    def lines(self) -> list[Line]:
        for name in SCENARIOS:
            for scenario in convert(self.scenarios.get(name, []), list[_Scenario], name):
                for line in scenario.search_space:
                    require_known_keys(line, Space, "a line of its search space", _LABELS)
                    for role in ("worker", "prefill", "decode"):
                        require_known_keys(line.get(role), Workers, f"a line's {role}")
        fixed = convert(self.scenarios.get(_FIXED, []), list[_Lengths], _FIXED)
        agentic = convert(self.scenarios.get(_AGENTIC, []), list[_Sessions], _AGENTIC)
        return [
            *(Line(space, {"isl": one.isl, "osl": one.osl}) for one in fixed for space in one.search_space),
            *(Line(space, {}, one.dram_utilization) for one in agentic for space in one.search_space),
        ]


def read_entry(content: Any, gpu_types: Collection[str]) -> MasterEntry:
    """Raises ValueError, with the reason, for an entry that cannot be run."""
    if isinstance(content, dict) and "scenarios" not in content:
        raise unknown_format("it has no scenarios")
    entry = convert(content, MasterEntry)
    if reason := next(_obstacles(entry, gpu_types), None):
        raise ValueError(reason)
    return entry


def _obstacles(entry: MasterEntry, gpu_types: Collection[str]) -> Iterator[str]:
    if entry.engine not in engine_names():
        name = f"{entry.framework} (TensorRT-LLM)" if entry.engine in ("trt", "trtllm") else entry.framework
        yield f"its engine is {name}, and only {' and '.join(engine_names())} can be run"
    if entry.gpu_type not in gpu_types:
        yield f"there is no GPU type '{entry.gpu_type}'"
    if not entry.scenarios.keys() & SCENARIOS:
        yield f"it has no {' or '.join(SCENARIOS)} scenario"
    elif not entry.lines():
        yield "its search space is empty"
    elif entry.disagg and any(line.space.tp for line in entry.lines()):
        yield "it is disaggregated, but a line of its search space has no prefill and decode"
    elif len({each.hardware for line in entry.lines() for each in line.space.roles.values()} - {None}) > 1:
        yield "its workers have different GPU types, and a deployment has one"
