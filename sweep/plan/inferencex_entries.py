"""Reads the entries of an InferenceX master config."""

from collections.abc import Collection, Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from sweep.engines import engine_names
from sweep.plan.records import convert

_Positive = Annotated[int, Meta(gt=0)]
SCENARIO = "fixed-seq-len"


class Space(Struct, rename="kebab", forbid_unknown_fields=True):
    """One line of a `search-space`. An unknown key would change the server, so it is refused."""

    tp: _Positive
    ep: _Positive = 1
    dp_attn: bool = False
    spec_decoding: str = "none"
    conc_start: _Positive | None = None
    conc_end: _Positive | None = None
    conc_list: list[_Positive] | None = None

    def __post_init__(self) -> None:
        has_range = self.conc_start and self.conc_end and self.conc_start <= self.conc_end
        if not (self.conc_list or has_range):
            raise ValueError("needs a conc-list, or a conc-start and a conc-end that is at least as high")


class _Lengths(Struct, rename="kebab"):
    isl: _Positive
    osl: _Positive
    search_space: list[Space]


class MasterEntry(Struct, rename="kebab"):
    """An entry, in InferenceX's own words: `model` is a checkpoint, and `framework` is an engine."""

    model: str
    runner: str
    precision: str
    framework: str
    scenarios: dict[str, Any]
    image: str | None = None
    model_prefix: str | None = None
    multinode: bool = False
    disagg: bool = False

    @property
    def gpu_type(self) -> str:
        return self.runner.removeprefix("cluster:").partition("-")[0]

    def spaces(self) -> list[tuple[int, int, Space]]:
        """Each line of the search space, after its input and output lengths."""
        lengths = convert(self.scenarios[SCENARIO], list[_Lengths], SCENARIO)
        return [(each.isl, each.osl, space) for each in lengths for space in each.search_space]


def read_entry(content: Any, gpu_types: Collection[str]) -> MasterEntry:
    """Raises ValueError, with the reason, for an entry that cannot be run."""
    entry = convert(content, MasterEntry)
    if reason := next(_obstacles(entry, gpu_types), None):
        raise ValueError(reason)
    return entry


def _obstacles(entry: MasterEntry, gpu_types: Collection[str]) -> Iterator[str]:
    if entry.disagg:
        yield "it is disaggregated"
    if entry.multinode:
        yield "it is a multi-node entry"
    if entry.framework not in engine_names():
        name = "trt (TensorRT-LLM)" if entry.framework == "trt" else entry.framework
        yield f"its engine is {name}, and only {' and '.join(engine_names())} can be run"
    if entry.gpu_type not in gpu_types:
        yield f"there is no GPU type '{entry.gpu_type}'"
    if SCENARIO not in entry.scenarios:
        yield f"it has no {SCENARIO} scenario"
    elif not entry.spaces():
        yield "its search space is empty"
