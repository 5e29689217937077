"""Reads a trace of PyTorch's profiler a block at a time, and keeps only what the GPU ran and why."""

import gzip
import re
import zlib
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]  # in microseconds

BLOCK_BYTES = 2**22
_MAX_UNDECODED_BYTES = 2**26  # no event is so long, so the file is damaged
_MAX_CUTS = 16
_EVENTS_BEGIN = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_OBJECTS = re.compile(rb"\}\s*,\s*\{")
_GPU_WORK = {"kernel", "gpu_memcpy", "gpu_memset"}
_LAUNCHES = {"cuda_runtime", "cuda_driver"}  # ROCm's calls have these categories too


class Unexplainable(Exception):
    """Its message ends a sentence that begins with the name of the trace."""


class _Args(msgspec.Struct, gc=False):
    correlation: int = -1  # joins a kernel to its launch, which for a CUDA graph is the whole graph's


class Event(msgspec.Struct, gc=False):
    cat: str = ""
    name: msgspec.Raw = msgspec.Raw(b'""')  # most are never needed, and some are not UTF-8
    ts: float = 0.0
    dur: float = 0.0
    args: _Args | None = None

    @property
    def text(self) -> str:
        return msgspec.json.decode(bytes(self.name).decode(errors="replace"), type=str)


class _Rest(msgspec.Struct):
    events: list[Event]


class Annotation(NamedTuple):
    """A named span of the CPU's timeline."""

    start: float
    end: float
    name: str


@dataclass(frozen=True)
class Trace:
    """Each array has an entry for each kernel or copy, in the order in which they began."""

    annotations: list[Annotation]
    names: list[str]
    name: NDArray[np.intp]  # a place in `names`
    is_kernel: NDArray[np.bool_]
    start: Times
    end: Times
    launch_start: Times  # NaN if it was launched before the profiler began
    launch_end: Times


def read_trace(path: Path) -> Trace:
    places: dict[bytes, int] = {}
    names: list[str] = []
    annotations = []
    work, launches = array("d"), array("d")
    for event in events_in(path):
        if event.cat in _GPU_WORK:
            place = places.setdefault(bytes(event.name), len(places))
            if place == len(names):
                names.append(event.text)
            correlation = event.args.correlation if event.args else -1
            work.extend((event.ts, event.ts + event.dur, correlation, place, event.cat == "kernel"))
        elif event.cat in _LAUNCHES and event.args:
            launches.extend((event.ts, event.ts + event.dur, event.args.correlation))
        elif event.cat == "user_annotation":
            annotations.append(Annotation(event.ts, event.ts + event.dur, event.text))
    launches.extend((np.nan, np.nan, np.inf))  # stands for each launch that was not recorded

    start, end, correlations, name, is_kernel = _sorted_columns(work, width=5, by=0)
    launch_start, launch_end, launched = _sorted_columns(launches, width=3, by=2)
    launch = np.searchsorted(launched, correlations)
    launch[launched[launch] != correlations] = -1
    annotations.sort(key=lambda each: (each.start, -each.end))
    return Trace(
        annotations,
        names,
        name.astype(np.intp),
        is_kernel.astype(bool),
        start,
        end,
        launch_start[launch],
        launch_end[launch],
    )


def _sorted_columns(values: "array[float]", width: int, by: int) -> Times:
    rows = np.frombuffer(values).reshape(-1, width)
    return rows[np.argsort(rows[:, by], kind="stable")].T


def events_in(path: Path) -> Iterator[Event]:
    """The profiler does not write events in order of time, so a part of a file is of no use."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            yield from _events(file.read)
    except (EOFError, zlib.error, gzip.BadGzipFile, msgspec.DecodeError):
        raise Unexplainable(
            "is cut off or damaged. The server may have been stopped, or its disk full, as it wrote it."
        ) from None
    except OSError as error:
        raise Unexplainable(f"cannot be read: {error.strerror or error}.") from None


def _events(read: Callable[[int], bytes]) -> Iterator[Event]:
    text = b""
    while not (begin := _EVENTS_BEGIN.search(text)):
        if not (block := read(BLOCK_BYTES)) or len(text) > _MAX_UNDECODED_BYTES:
            raise Unexplainable("has no traceEvents. It is cut off, or PyTorch's profiler did not write it.")
        text += block
    text = text[begin.end() :]
    while len(text) <= _MAX_UNDECODED_BYTES and (block := read(BLOCK_BYTES)):
        events, text = _whole_events(text)
        yield from events
        text += block
    yield from msgspec.json.decode(b'{"events":[' + text, type=_Rest).events


def _whole_events(text: bytes) -> tuple[list[Event], bytes]:
    """The events up to one of the last ends of an object, and the text that is left."""
    cuts = list(_BETWEEN_OBJECTS.finditer(text, max(len(text) - 2**16, 0)))
    for cut in reversed(cuts[-_MAX_CUTS:]):
        try:
            events = msgspec.json.decode(b"[" + text[: cut.start()] + b"}]", type=list[Event])
        except msgspec.DecodeError:  # the cut is inside an event
            continue
        return events, text[cut.end() - 1 :]
    return [], text
