"""Finds an engine's steps in a trace, and gives each moment of a step to the kernels that ran in it.

A step is timed on the GPU, from the end of the step before it to the end of its own last kernel. Its kernels
are known by when the CPU launched them, since an engine that overlaps its scheduling runs a step ahead.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sweep.core.words import counted
from sweep.profiles.classes import (
    BACKGROUND,
    IDLE_IN_MODEL,
    IDLE_OUTSIDE_MODEL,
    PAUSES,
    QUEUED,
    Kernel,
    Rule,
    classify,
)
from sweep.profiles.trace import Annotation, Times, Trace, Unexplainable

# With `detailed_trace_annotation`, vLLM writes `execute_32_context_0(sq0sk0...)_generation_32(sq32sk...)`.
_VLLM_STEP = re.compile(r"execute_(?:\d+_)?context_\d+\((?:sq)?(\d+)[^)]*\)_generation_(\d+)\(")
_SGLANG_STEP = re.compile(r"step\[(\w+) bs=(\d+)(?: toks=(\d+))?")
# SGLang's draft model runs in these spans, before a step and after it.
_DRAFT, _DRAFT_EXTEND = "draft", "draft_extend"
_LAUNCH_LATENCY_US = 50  # the longest that a kernel takes to reach an idle GPU


class Phase(StrEnum):
    DECODE = "decode"
    PREFILL = "prefill"
    MIXED = "mixed"  # it prefills some requests and decodes others


class Batch(NamedTuple):
    phase: Phase | None  # None if it has no request
    requests: int = 0  # those that decode
    prompt_tokens: int = 0

    @property
    def shape(self) -> "Batch":
        """Equal for like steps. A size is rounded up to one of four to each doubling."""
        to_a_doubling = 1 if self.phase is Phase.MIXED else 4  # there the prompts take most of the time
        return Batch(
            self.phase, _size_class(self.requests, to_a_doubling), _size_class(self.prompt_tokens, 4)
        )


def _size_class(size: int, to_a_doubling: int) -> int:
    return size and 1 + math.ceil(to_a_doubling * math.log2(size))


@dataclass(frozen=True)
class Steps:
    batches: list[Batch]
    kernels: list[Kernel]
    ms: Times  # a row for each step, and a column for each kernel
    launches: NDArray[np.intp]  # of each step, where a whole CUDA graph is one
    between_ms: float  # in which the server may have had no request


def batch_of(annotation: str) -> Batch | None:
    """None if the annotation does not begin a step."""
    if found := _VLLM_STEP.match(annotation):
        tokens, requests = map(int, found.groups())
        if tokens:
            return Batch(Phase.MIXED if requests else Phase.PREFILL, requests, tokens)
        return Batch(Phase.DECODE if requests else None, requests)
    if not (found := _SGLANG_STEP.match(annotation)) or found[1].startswith("DRAFT"):
        return None
    mode, requests, tokens = found[1], int(found[2]), int(found[3] or 0)
    if mode in ("DECODE", "VERIFY", "TARGET_VERIFY"):
        return Batch(Phase.DECODE, requests)
    if mode == "MIXED":
        return Batch(Phase.MIXED, requests)
    return Batch(None) if mode in ("IDLE", "PREBUILT") else Batch(Phase.PREFILL, 0, tokens)


def marked_steps(annotations: Sequence[Annotation]) -> list[tuple[Annotation, Batch]]:
    """A step's span is widened to hold its draft model's work, whose own steps are left out."""
    found: list[tuple[Annotation, Batch]] = []
    draft_start = draft_end = -math.inf
    for annotation in annotations:
        if annotation.name == _DRAFT:
            draft_start, draft_end = annotation.start, annotation.end
        elif annotation.name == _DRAFT_EXTEND:
            draft_end = max(draft_end, annotation.end)
            if found:
                step, own = found.pop()
                found.append((step._replace(end=annotation.end), own))
        elif annotation.start >= draft_end and (batch := batch_of(annotation.name)):
            if found and annotation.start < found[-1][0].end:  # some builds mark each step twice
                found.pop()
            has_draft = draft_start >= found[-1][0].end if found else draft_start > -math.inf
            if has_draft and batch.phase is not Phase.PREFILL:
                annotation = annotation._replace(start=draft_start)
            found.append((annotation, batch))
    return found


def steps_of(trace: Trace, rules: Sequence[Rule]) -> Steps:
    marked = marked_steps(trace.annotations)
    if not trace.is_kernel.any():
        count = counted(sum(batch.phase is not None for _, batch in marked), "step")
        raise Unexplainable(
            f"has {count} but no GPU events. The server ran on a CPU, was idle, or could not use CUPTI."
        )
    if not marked:
        raise Unexplainable("marks no steps. The server was idle, or its engine is too old to mark them.")
    launches = np.unique(trace.launch_start[~np.isnan(trace.launch_start)])
    begun, starts, ends = _windows(trace, marked, launches)
    whole = [n for n, (_, batch) in enumerate(marked) if batch.phase and ends[n] > starts[n]]
    if not whole:
        raise Unexplainable("has no step whose kernels were recorded.")
    if len(whole) > 2:  # the profiler's start slows the first, and its stop may cut the last
        whole = whole[1:-1]
    kernels = [*(classify(name, rules) for name in trace.names), *PAUSES]
    annotations = [annotation for annotation, _ in marked]
    starts, ends = starts[whole], ends[whole]
    return Steps(
        batches=[marked[n][1] for n in whole],
        kernels=kernels,
        ms=_divide(trace, annotations, kernels, starts, ends) / 1000,
        launches=np.diff(np.searchsorted(launches, [*begun, math.inf]))[whole],
        between_ms=float((starts[1:] - ends[:-1]).sum()) / 1000,
    )


def _windows(
    trace: Trace, marked: Sequence[tuple[Annotation, Batch]], launches: Times
) -> tuple[Times, Times, Times]:
    """When each step began on the CPU, and began and ended on the GPU. One with no kernel takes no time."""
    is_owned = trace.is_kernel & ~np.isnan(trace.launch_start)
    begun = np.array([annotation.start for annotation, _ in marked])
    earliest = np.full(len(marked), -math.inf)
    # Until the first one's kernels run, the GPU may be busy with work from before the profiler began.
    earliest[0] = trace.start[is_owned & (trace.launch_start >= begun[0])].min(initial=trace.end.max())
    for n in range(1, len(marked)):
        (before, earlier_batch), (_, batch) = marked[n - 1], marked[n]
        if batch.phase is Phase.PREFILL or earlier_batch.phase is None:  # it may have waited for a request
            earliest[n] = begun[n] = _after_longest_pause(launches, before.end, begun[n])
    # Sampling follows a step's annotation, so a step has all that is launched until the next one begins.
    owner = np.searchsorted(begun, trace.launch_start[is_owned], side="right") - 1
    ends = earliest.copy()
    np.maximum.at(ends, owner[owner >= 0], trace.end[is_owned][owner >= 0])
    ends = np.maximum.accumulate(ends)
    return begun, np.maximum(earliest, np.concatenate([[-math.inf], ends[:-1]])), ends


def _after_longest_pause(launches: Times, start: float, end: float) -> float:
    """SGLang launches a few kernels for a step before it annotates it."""
    first, last = np.searchsorted(launches, [start, end])
    times = np.concatenate([[start], launches[first:last], [end]])
    return float(times[np.diff(times).argmax() + 1])


def _divide(
    trace: Trace, annotations: Sequence[Annotation], kernels: Sequence[Kernel], starts: Times, ends: Times
) -> Times:
    """Kernels that overlap share that time equally. One of the background gets none beside any other."""
    in_background = np.array([kernel.kind in BACKGROUND for kernel in kernels])[trace.name]
    edges = np.unique(np.concatenate([starts[:1], trace.start, trace.end]))
    totals = np.zeros((len(starts), len(kernels)))
    free = np.diff(edges)  # from each edge to the next, what no earlier layer has taken
    layers = [(trace.start[own], trace.end[own], trace.name[own]) for own in (~in_background, in_background)]
    for start, end, column in (*layers, _pauses(trace, annotations, kernels, edges[0])):
        running = _under_way(start, end, edges[:-1])
        clock = np.concatenate([[0], np.cumsum(free / np.maximum(running, 1))])
        span, step = _overlaps(start, end, starts, ends)
        until = np.interp(np.minimum(end[span], ends[step]), edges, clock)
        since = np.interp(np.maximum(start[span], starts[step]), edges, clock)
        np.add.at(totals, (step, column[span]), until - since)
        free = np.where(running, 0, free)
    return totals


def _pauses(
    trace: Trace, annotations: Sequence[Annotation], kernels: Sequence[Kernel], origin: float
) -> tuple[Times, Times, NDArray[np.intp]]:
    """A GPU that has run out of work waits for the CPU until its next kernel has been launched.

    The CPU is in the model for as long as a step's annotation lasts.
    """
    since = np.maximum.accumulate(np.concatenate([[origin], trace.end[:-1]]))
    is_gap = trace.start > since
    since, until, launched = since[is_gap], trace.start[is_gap], trace.launch_end[is_gap]
    queued = np.where(launched > since, np.minimum(launched + _LAUNCH_LATENCY_US, until), since)
    entered, left = np.array([(each.start, each.end) for each in annotations]).T
    cuts = np.unique(np.concatenate([since, queued, until, entered, left]))
    is_paused = _under_way(since, until, cuts[:-1]) > 0
    start, end = cuts[:-1][is_paused], cuts[1:][is_paused]
    column = np.select(
        [_under_way(queued, until, start) > 0, _under_way(entered, left, start) > 0],
        [kernels.index(QUEUED), kernels.index(IDLE_IN_MODEL)],
        kernels.index(IDLE_OUTSIDE_MODEL),
    )
    return start, end, column


def _under_way(start: Times, end: Times, moments: Times) -> NDArray[np.intp]:
    """How many spans have begun and not ended at each moment. `start` is in order."""
    return np.searchsorted(start, moments, "right") - np.searchsorted(np.sort(end), moments, "right")


def _overlaps(
    start: Times, end: Times, starts: Times, ends: Times
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each pair of a span and a step that share some time, as their two places."""
    first = np.searchsorted(ends, start, "right")
    counts = np.maximum(np.searchsorted(starts, end) - first, 0)
    span = np.repeat(np.arange(len(start)), counts)
    return span, first[span] + np.arange(len(span)) - (np.cumsum(counts) - counts)[span]
