"""A server's profile: the mean of its like steps on each rank, and how they differ from another server's."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sweep.analysis.rows import grouped
from sweep.profiles.classes import ATTENTION, COMMUNICATION, PAUSES, UNCLASSED, Kernel, Rule
from sweep.profiles.steps import Batch, Phase, steps_of
from sweep.profiles.trace import Times, Unexplainable, read_trace

_TRACE_SUFFIX = re.compile(r"(\.pt)?(\.trace)?\.json(\.gz)?$")
_TIMESTAMP = re.compile(r"\.\d{10,}$|\d{10}\.\d+-")  # vLLM's follows the rank, and SGLang's comes before it
_VLLM_FRONTEND = ".async_llm."
_STALL, _RARE, _ENOUGH_STEPS = 3, 0.02, 10  # a step three times as long as the median, once in 50
_LEAST_CHANGE = 0.01
_USUAL_SPREAD = 0.05  # of like prefill steps, whose contexts differ and whose GPU's clock varies


@dataclass(frozen=True)
class MeanStep:
    count: int
    requests: float
    prompt_tokens: float
    launches: float
    kernels: Mapping[Kernel, float]  # in ms
    variance: float  # of the mean of `ms`
    median_ms: float

    @property
    def ms(self) -> float:
        return sum(self.kernels.values())

    @cached_property
    def kinds(self) -> dict[str, float]:
        """Largest first."""
        found = grouped(self.kernels, lambda kernel: kernel.kind)
        totals = {kind: sum(self.kernels[kernel] for kernel in own) for kind, own in found.items()}
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    @property
    def own_ms(self) -> float:
        """Ranks keep in step, so a faster one spends the difference waiting in its collectives."""
        return self.ms - self.kinds.get(COMMUNICATION, 0)

    @property
    def unclassed_share(self) -> float:
        busy = sum(ms for kernel, ms in self.kernels.items() if kernel not in PAUSES)
        return self.kinds.get(UNCLASSED, 0) / busy if busy else 0


def _weighted(steps: Sequence[MeanStep], weights: Sequence[int]) -> MeanStep:
    shares = [(step, weight / sum(weights)) for step, weight in zip(steps, weights, strict=True)]
    kernels: dict[Kernel, float] = defaultdict(float)
    for step, share in shares:
        for kernel, ms in step.kernels.items():
            kernels[kernel] += share * ms
    return MeanStep(
        count=sum(step.count for step in steps),
        requests=sum(share * step.requests for step, share in shares),
        prompt_tokens=sum(share * step.prompt_tokens for step, share in shares),
        launches=sum(share * step.launches for step, share in shares),
        kernels=dict(kernels),
        variance=sum(share**2 * step.variance for step, share in shares),
        median_ms=sum(share * step.median_ms for step, share in shares),
    )


@dataclass(frozen=True)
class Rank:
    name: str
    shapes: Mapping[Batch, MeanStep]
    stalls_ms: Sequence[float]  # the steps that are left out
    between_ms: float

    def mean(self, phase: Phase) -> MeanStep:
        steps = [step for shape, step in self.shapes.items() if shape.phase is phase]
        return _weighted(steps, [step.count for step in steps])


@dataclass(frozen=True)
class Profile:
    ranks: list[Rank]
    problems: list[str]  # a sentence for each trace that cannot be explained

    @property
    def phases(self) -> list[Phase]:
        return [phase for phase in Phase if self.slowest_first(phase)]

    def slowest_first(self, phase: Phase) -> list[Rank]:
        ranks = [rank for rank in self.ranks if any(shape.phase is phase for shape in rank.shapes)]
        return sorted(ranks, key=lambda rank: -rank.mean(phase).own_ms)

    def step(self, phase: Phase) -> MeanStep:
        """That of the slowest rank."""
        return self.slowest_first(phase)[0].mean(phase)


def traces_in(path: Path) -> list[Path]:
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [f for f in files if f.is_file() and _TRACE_SUFFIX.search(f.name) and _VLLM_FRONTEND not in f.name]


def read_profile(path: Path, rules: tuple[Rule, ...]) -> Profile:
    """`path` is one trace, or a folder that has one for each rank."""
    ranks, problems = [], []
    for file in traces_in(path):
        try:
            ranks.append(_read_rank(file, file.stat().st_mtime_ns, rules))
        except Unexplainable as error:
            problems.append(f"The trace {file.name} {error}")
    if not (ranks or problems):
        is_nsys = any(path.glob("*.nsys-rep"))
        advice = " Open its .nsys-rep in Nsight Systems, or use profile.tool=torch." if is_nsys else ""
        problems.append(f"{path} has no trace of PyTorch's profiler.{advice}")
    return Profile(ranks, problems)


@lru_cache(maxsize=256)  # a run explains its profiles in its reports, and again in the terminal
def _read_rank(path: Path, version: int, rules: tuple[Rule, ...]) -> Rank:
    steps = steps_of(read_trace(path), rules)
    shapes, stalls = {}, []
    for shape, places in grouped(range(len(steps.batches)), lambda n: steps.batches[n].shape).items():
        totals = steps.ms[places].sum(axis=1)
        is_stall = totals > _STALL * np.median(totals)
        if len(places) < _ENOUGH_STEPS or is_stall.sum() > max(_RARE * len(places), 1):
            is_stall[:] = False  # they are the server's habit, and not a hiccup of the profiler
        stalls += totals[is_stall].tolist()
        kept = np.array(places)[~is_stall]
        means = steps.ms[kept].mean(axis=0).tolist()
        shapes[shape] = MeanStep(
            count=len(kept),
            requests=float(np.mean([steps.batches[n].requests for n in kept])),
            prompt_tokens=float(np.mean([steps.batches[n].prompt_tokens for n in kept])),
            launches=float(steps.launches[kept].mean()),
            kernels={kernel: ms for kernel, ms in zip(steps.kernels, means, strict=True) if ms > 0},
            variance=_variance_of_mean(totals[~is_stall]),
            median_ms=float(np.median(totals)),
        )
    name = _TIMESTAMP.sub("", _TRACE_SUFFIX.sub("", path.name))
    return Rank(name, shapes, stalls, steps.between_ms)


def _variance_of_mean(ms: Times) -> float:
    """As if one more step had strayed by the usual spread, since a few steps may agree by chance."""
    squares = ((ms - ms.mean()) ** 2).sum() + (_USUAL_SPREAD * ms.mean()) ** 2
    return float(squares) / len(ms) ** 2


class KernelChange(NamedTuple):
    """One kernel of both servers, or all the kernels of one job that only one of them has."""

    before: Mapping[Kernel, float]
    after: Mapping[Kernel, float]

    @property
    def kernel(self) -> Kernel:
        return next(iter(self.after or self.before))

    @property
    def ms(self) -> float:
        return sum(self.after.values()) - sum(self.before.values())


@dataclass(frozen=True)
class Change:
    """The like steps of two servers' slowest ranks. Each shape weighs the same on both sides."""

    phase: Phase
    before: MeanStep
    after: MeanStep

    @property
    def ms(self) -> float:
        return self.after.ms - self.before.ms

    @property
    def ms_from_size(self) -> float:
        """Like steps may differ in size. Prompts lengthen a whole step, and requests mostly its attention."""
        before, after = self.before, self.after
        if before.prompt_tokens:
            return before.ms * (after.prompt_tokens / before.prompt_tokens - 1)
        if before.requests:
            return before.kinds.get(ATTENTION, 0) * (after.requests / before.requests - 1)
        return 0

    @property
    def is_clear(self) -> bool:
        noise = 2 * math.sqrt(self.before.variance + self.after.variance)
        margin = max(noise, _LEAST_CHANGE * self.before.ms)
        least, most = sorted((0, self.ms_from_size))
        return not least - margin <= self.ms <= most + margin

    def of(self, kernel: Kernel) -> float:
        return self.after.kernels.get(kernel, 0) - self.before.kernels.get(kernel, 0)

    @property
    def causes(self) -> dict[str, float]:
        """The change in each kind, largest first, whichever its sign."""
        before, after = self.before.kinds, self.after.kinds
        changes = {kind: after.get(kind, 0) - before.get(kind, 0) for kind in after | before}
        return dict(sorted(changes.items(), key=lambda item: -abs(item[1])))

    @property
    def kernels(self) -> list[KernelChange]:
        before, after = self.before.kernels, self.after.kernels

        def partners(kernel: Kernel) -> Kernel:
            return kernel if kernel in before and kernel in after else kernel._replace(name="")

        def among(kernels: Iterable[Kernel], side: Mapping[Kernel, float]) -> dict[Kernel, float]:
            return {k: side[k] for k in sorted((k for k in kernels if k in side), key=lambda k: -side[k])}

        kernels = [kernel for kernel in {**before, **after} if kernel not in PAUSES]
        changes = [
            KernelChange(among(own, before), among(own, after)) for own in grouped(kernels, partners).values()
        ]
        return sorted(changes, key=lambda change: -abs(change.ms))


def changes_between(before: Profile, after: Profile) -> list[Change]:
    """For each phase that has like steps. The first is the clear change that adds up to the most time."""
    changes = []
    for phase in (phase for phase in before.phases if phase in after.phases):
        old, new = (profile.slowest_first(phase)[0].shapes for profile in (before, after))
        if shapes := [shape for shape in old if shape.phase is phase and shape in new]:
            weights = [min(old[shape].count, new[shape].count) for shape in shapes]
            means = (_weighted([side[shape] for shape in shapes], weights) for side in (old, new))
            changes.append(Change(phase, *means))

    def total_ms(change: Change) -> float:
        return abs(change.ms) * min(change.before.count, change.after.count) if change.is_clear else 0

    return sorted(changes, key=total_ms, reverse=True)
