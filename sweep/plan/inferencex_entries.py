"""Reads entries of an InferenceX master config."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from sweep.engines import engine_names

_Positive = Annotated[int, Meta(gt=0)]
_SCENARIO = "fixed-seq-len"


class Space(Struct, rename="kebab", forbid_unknown_fields=True):
    """An unknown key here would change the server, so it is refused rather than ignored."""

    tp: _Positive
    ep: _Positive = 1
    dp_attn: bool = False
    spec_decoding: str = "none"
    conc_start: _Positive | None = None
    conc_end: _Positive | None = None
    conc_list: list[_Positive] | None = None

    def __post_init__(self) -> None:
        if not self.conc_list and not (
            self.conc_start and self.conc_end and self.conc_start <= self.conc_end
        ):
            raise ValueError("needs conc-list, or conc-start and a conc-end that is no lower")

    @property
    def concurrency(self) -> list[int] | str:
        return self.conc_list or f"{self.conc_start}..{self.conc_end}"


class _Lengths(Struct, rename="kebab"):
    isl: _Positive
    osl: _Positive
    search_space: list[Space]


class _Entry(Struct, rename="kebab"):
    model: str
    runner: str
    precision: str
    framework: str
    scenarios: dict[str, Any]
    image: str | None = None
    model_prefix: str | None = None
    multinode: bool = False
    disagg: bool = False


@dataclass(frozen=True)
class Entry:
    key: str
    checkpoint: str
    short_name: str
    precision: str
    card: str
    engine: str
    image: str | None
    spaces: list[tuple[int, int, Space]]  # isl, osl
    other_scenarios: list[str]


def read_entry(key: str, content: Any, cards: Collection[str]) -> Entry:
    """Raises ValueError, with the reason, for an entry that cannot be run."""
    entry = msgspec.convert(content, _Entry, strict=False)
    card = entry.runner.partition("-")[0]
    for reason in _obstacles(entry, card, cards):
        raise ValueError(reason)
    lengths = msgspec.convert(entry.scenarios[_SCENARIO], list[_Lengths], strict=False)
    if not any(each.search_space for each in lengths):
        raise ValueError("its search space is empty")
    return Entry(
        key=key,
        checkpoint=entry.model,
        short_name=f"{entry.model_prefix or entry.model.rpartition('/')[2]}_{entry.precision}",
        precision=entry.precision,
        card=card,
        engine=entry.framework,
        image=entry.image and entry.image.replace("#", "/"),  # enroot's way to write a registry
        spaces=[(each.isl, each.osl, space) for each in lengths for space in each.search_space],
        other_scenarios=[name for name in entry.scenarios if name != _SCENARIO],
    )


def _obstacles(entry: _Entry, card: str, cards: Collection[str]) -> Iterator[str]:
    if entry.disagg:
        yield "it is disaggregated"
    if entry.multinode:
        yield "it is a multi-node entry"
    if entry.framework not in engine_names():
        name = "trt (TensorRT-LLM)" if entry.framework == "trt" else entry.framework
        yield f"its engine is {name}, and only {' and '.join(engine_names())} can be run"
    if card not in cards:
        yield f"there is no card '{card}'"
    if _SCENARIO not in entry.scenarios:
        yield f"it has no {_SCENARIO} scenario"
