"""Reads the entries of an InferenceX master config."""

from collections.abc import Collection, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from sweep.core.json_records import convert
from sweep.engines import engine_names
from sweep.engines.routers import NATIVE

_Positive = Annotated[int, Meta(gt=0)]
SCENARIOS = _FIXED, _AGENTIC = "fixed-seq-len", "agentic-coding"


class _Sizes(Struct, rename="kebab", forbid_unknown_fields=True):
    """An unknown key would change the server, so it is refused."""

    ep: _Positive = 1
    pp: _Positive = 1
    dp_attn: bool = False
    dcp_size: _Positive = 1
    pcp_size: _Positive = 1


class Workers(_Sizes, kw_only=True):
    tp: _Positive
    num_worker: Annotated[int, Meta(ge=0)] = 1
    additional_settings: tuple[str, ...] = ()  # each is NAME=VALUE


class _OffloadBackend(Struct):
    name: str


class Space(_Sizes):
    """One line of a `search-space`. It has either sizes of its own, or `prefill` and `decode`."""

    tp: _Positive | None = None
    prefill: Workers | None = None
    decode: Workers | None = None
    router: Any = None  # this and the next only label InferenceX's results
    kv_p2p_transfer: Any = None
    spec_decoding: str = "none"
    kv_offloading: Literal["none", "dram"] = "none"
    kv_offload_backend: _OffloadBackend | None = None
    conc_start: _Positive | None = None
    conc_end: _Positive | None = None
    conc_list: list[_Positive] | None = None

    def __post_init__(self) -> None:
        has_range = self.conc_start and self.conc_end and self.conc_start <= self.conc_end
        if not (self.conc_list or has_range):
            raise ValueError("needs a conc-list, or a conc-start and a conc-end that is at least as high")
        if not (self.tp or (self.prefill and self.decode and self.prefill.num_worker)):
            raise ValueError("needs a tp, or a prefill with at least one worker and a decode")
        if self.tp and (self.prefill or self.decode):
            raise ValueError("cannot have a tp beside prefill or decode")

    @property
    def roles(self) -> dict[str, Workers]:
        """InferenceX writes aggregated workers on several nodes as prefill workers with no decode workers."""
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

    def __post_init__(self) -> None:
        self.framework = self.framework.lower()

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
        fixed = convert(self.scenarios.get(_FIXED, []), list[_Lengths], _FIXED)
        agentic = convert(self.scenarios.get(_AGENTIC, []), list[_Sessions], _AGENTIC)
        return [
            *(Line(space, {"isl": one.isl, "osl": one.osl}) for one in fixed for space in one.search_space),
            *(Line(space, {}, one.dram_utilization) for one in agentic for space in one.search_space),
        ]


def read_entry(content: Any, gpu_types: Collection[str]) -> MasterEntry:
    """Raises ValueError, with the reason, for an entry that cannot be run."""
    entry = convert(content, MasterEntry)
    if reason := next(_obstacles(entry, gpu_types), None):
        raise ValueError(reason)
    return entry


def _obstacles(entry: MasterEntry, gpu_types: Collection[str]) -> Iterator[str]:
    if entry.engine not in engine_names():
        name = f"{entry.framework} (TensorRT-LLM)" if entry.engine == "trt" else entry.framework
        yield f"its engine is {name}, and only {' and '.join(engine_names())} can be run"
    if entry.gpu_type not in gpu_types:
        yield f"there is no GPU type '{entry.gpu_type}'"
    if not entry.scenarios.keys() & SCENARIOS:
        yield f"it has no {' or '.join(SCENARIOS)} scenario"
    elif not entry.lines():
        yield "its search space is empty"
    elif entry.disagg and any(line.space.tp for line in entry.lines()):
        yield "it is disaggregated, but a line of its search space has no prefill and decode"
