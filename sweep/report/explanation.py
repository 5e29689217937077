"""Where a step's time goes, or why it differs between two servers, in sentences, tables and JSON."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sweep.analysis.names import joined
from sweep.analysis.rows import distinct, gpus_of
from sweep.analysis.settings import work_differences
from sweep.analysis.validity import is_spoiled
from sweep.core.redact import hide_text
from sweep.core.words import counted, some
from sweep.profiles.classes import GAPS, IDLE, IDLE_IN_MODEL, IDLE_OUTSIDE_MODEL, PAUSES, UNCLASSED, Kernel
from sweep.profiles.profile import Change, KernelChange, MeanStep, Profile, changes_between
from sweep.profiles.steps import Phase
from sweep.report.charts.causes import causes_chart
from sweep.report.charts.chart import Chart
from sweep.report.document import Alert, Code, Numeric, Record, ReportSection, Table, signed
from sweep.report.profiled import Profiled, Subject, is_pipelined

Json = dict[str, Any]

_TITLES = {
    "gemm": "the matrix products",
    "moe": "the expert kernels",
    "copy": "memory copies",
    "other": "other kernels",
    UNCLASSED: "kernels with no class",
    IDLE: "the GPU waiting for the CPU",
    GAPS: "gaps between queued kernels",
}
_VISIBLE_MS = 0.005
_MAX_KERNELS = 8
_LEAST_KERNEL_SHARE, _NOTABLE_SIZE = 0.01, 0.1  # of a step's change
_MAX_NAME = 56
_BAR = 24  # characters
_LEAST_SCALE = 0.1  # of a step, so that noise does not fill the chart
_FEW_STEPS = 5
_MAX_UNCLASSED, _NOTABLE_WAIT = 0.05, 0.05
_WITHOUT_PROFILER = "The profiler slows the CPU. Before it began, the client saw a median step of"
_BOILERPLATE = re.compile(
    r"^void |^std::enable_if.*?>::type |\(anonymous namespace\)::|cutlass::(device_kernel|Kernel2?)<"
    r"|flash::enable_sm\w+<|kernel_cutlass_kernel_"
)


@dataclass(frozen=True)
class Explanation:
    title: str
    answer: str
    notes: list[str]
    tables: list[Table] = field(default_factory=list)
    phases: list[Json] = field(default_factory=list)  # the answer's comes first
    charts: list[Chart] = field(default_factory=list)

    @property
    def section(self) -> ReportSection:
        return ReportSection(self.title, list(map(signed, self.notes)), self.tables)

    @property
    def summary(self) -> list[str]:
        """A section with no table is not shown, so then its notes are part of the answer."""
        return [self.answer] if self.tables else [self.answer, *self.notes]

    def json(self) -> Json:
        return {"title": self.title, "answer": self.answer, "notes": self.notes, "phases": self.phases}


def explanations(subjects: Sequence[Subject]) -> list[Explanation]:
    """Two servers that cannot be compared are each explained alone."""
    found = []
    for subject in subjects:
        if len(subject) == 1:
            found.append(_of_one(*subject))
            continue
        found.append(comparison := _of_two(*subject))
        if not comparison.phases:
            found += [_of_one(each) for each in subject if each.profile.ranks]
    return list({(each.title, each.answer): each for each in found}.values())


def explanations_json(found: Sequence[Explanation]) -> Json:
    """The first answer and its causes, and then every explanation in full."""
    first = found[0]
    causes = first.phases[0].get("causes", []) if first.phases else []
    return {"answer": first.answer, "causes": causes, "explanations": [each.json() for each in found]}


def _of_one(server: Profiled) -> Explanation:
    title, profile = f"Where a step's time goes: {joined(server.point, server.name)}", server.profile
    if not profile.ranks:
        return Explanation(title, Alert(profile.problems[0]), list(map(Alert, profile.problems[1:])))
    steps = {phase: profile.step(phase) for phase in profile.phases}
    answer = " ".join(text for phase, step in steps.items() for text in _time_of(server, phase, step))
    tables = [table for phase, step in steps.items() for table in _tables_of(phase, step)]
    phases = [_step_json(profile, phase, step) | {"phase": phase} for phase, step in steps.items()]
    return Explanation(title, answer, list(_notes_on(server, steps)), tables, phases)


def _of_two(before: Profiled, after: Profiled) -> Explanation:
    title = f"Why a step differs: {joined(after.point, f'{after.name} against {before.name}')}"
    problems = [Alert(f"{each.name}: {text}") for each in (before, after) for text in each.profile.problems]
    if not (before.profile.ranks and after.profile.ranks):
        answer = f"{after.name} cannot be compared with {before.name}. {problems[0]}"
        return Explanation(title, Alert(answer), [*problems[1:]])
    if not (changes := changes_between(before.profile, after.profile)):
        answer = f"{after.name} and {before.name} ran no steps of a like size, so they cannot be compared."
        return Explanation(title, Alert(answer), ["Profile a closed loop, or for longer."])
    answer, *others = (" ".join(_difference(change, before, after)) for change in changes)
    old = list(_notes_on(before, {change.phase: change.before for change in changes}))
    new = list(_notes_on(after, {change.phase: change.after for change in changes}))
    notes = [*others, *_unlike(before, after, changes)]
    notes += [type(note)(f"{'Both' if note in new else before.name}: {note}") for note in old]
    notes += [type(note)(f"{after.name}: {note}") for note in new if note not in old]
    shown = [changes[0], *(change for change in changes[1:] if change.is_clear)]
    tables = [table for change in shown for table in _tables_between(change, before.name, after.name)]
    phases = [_change_json(change, before.profile, after.profile) for change in changes]
    charts = [
        causes_chart(
            f"A {change.phase} step: {after.name} against {before.name}",
            {_title(kind): ms for kind, ms in change.causes.items() if abs(ms) >= _VISIBLE_MS},
        )
        for change in changes
        if change.is_clear
    ]
    return Explanation(title, answer, notes, tables, phases, charts)


def _a_step(phase: Phase, is_inflated: bool) -> str:
    return f"Under the profiler, a {phase} step" if is_inflated else f"A {phase} step"


def _time_of(server: Profiled, phase: Phase, step: MeanStep) -> Iterator[str]:
    kind, ms = next(iter(step.kinds.items()))
    is_inflated = phase is Phase.DECODE and server.is_slowed
    subject = f"{_a_step(phase, is_inflated)}{_size(step)}"
    yield f"{subject} takes {_ms(step.ms)} ms, and {_ms(ms)} ms of that is {_place(kind)}."
    if kind == IDLE:
        shares = {pause: step.kernels.get(pause, 0) for pause in PAUSES}
        yield _waiting(shares, f"{step.launches:,.0f} launches")
    if is_inflated and server.unprofiled_ms:
        yield f"{_WITHOUT_PROFILER} {_ms(server.unprofiled_ms)} ms."


def _difference(change: Change, before: Profiled, after: Profiled) -> Iterator[str]:
    def of_each(old: str, new: str, unit: str) -> str:
        return f"{new} {unit} with {after.name} and {old} with {before.name}"

    is_inflated = change.phase is Phase.DECODE and (before.is_slowed or after.is_slowed)
    step = f"{_a_step(change.phase, is_inflated)} takes"
    if not change.is_clear:
        times = of_each(_ms(change.before.ms), _ms(change.after.ms), "ms")
        yield f"{step} {times}, which is no clear difference."
    else:
        kind, ms = next((kind, ms) for kind, ms in change.causes.items() if ms * change.ms > 0)
        part = f"{_ms(abs(ms))} ms of that" if abs(ms) <= abs(change.ms) else "all of that"
        total = f"{_ms(abs(change.ms))} ms {'longer' if change.ms > 0 else 'less'}"
        yield f"{step} {total} with {after.name} than with {before.name}, and {part} is {_place(kind)}."
        if kind == IDLE:
            launches = of_each(f"{change.before.launches:,.0f}", f"{change.after.launches:,.0f}", "launches")
            yield _waiting({pause: change.of(pause) / ms for pause in PAUSES}, launches)
    old_size, new_size = _size(change.before), _size(change.after)
    if old_size != new_size and abs(change.ms_from_size) > _NOTABLE_SIZE * abs(change.ms):
        yield (
            f"A step{new_size} with {after.name} is set beside one{old_size} with "
            f"{before.name}, which alone could make a difference of {_ms(abs(change.ms_from_size))} ms."
        )
    old, new = before.unprofiled_ms, after.unprofiled_ms
    if is_inflated and old and new:
        yield f"{_WITHOUT_PROFILER} {of_each(_ms(old), _ms(new), 'ms')}."


def _waiting(shares: Mapping[Kernel, float], launches: str) -> str:
    """Tells a lack of CUDA graphs from a slow scheduler."""
    is_in_model = shares[IDLE_IN_MODEL] >= shares[IDLE_OUTSIDE_MODEL]
    place = "in the model's code" if is_in_model else "outside the model's code, such as in the scheduler"
    return f"That waiting is mostly {place}. A step has {launches}, and a CUDA graph counts as one."


def _unlike(before: Profiled, after: Profiled, changes: Sequence[Change]) -> Iterator[str]:
    compared = {change.phase for change in changes}
    for phase in distinct([*before.profile.phases, *after.profile.phases]):
        if phase not in compared:
            yield f"The {phase} steps are not compared, as the two ran none of a like size."
    if not (before.row and after.row):
        return
    if names := [name for name in work_differences([before.row], [after.row]) if name != "load.profile"]:
        yield Alert(f"The loads differ in {some(names)}, so like steps may not have done the same work.")
    if len({(gpus_of(row), row["gpu_name"]) for row in (before.row, after.row)}) > 1:
        yield Alert("The two did not run on the same node and GPUs, which may be part of the difference.")
    if before.row["speculative"] or after.row["speculative"]:
        old, new = (row["acceptance_length"] or 1 for row in (before.row, after.row))
        tokens = f"{new:.2f} tokens with {after.name}, and {old:.2f} with {before.name}"
        yield f"A decode step gives each request {tokens}."


def _notes_on(server: Profiled, steps: Mapping[Phase, MeanStep]) -> Iterator[str]:
    profile = server.profile
    yield from map(Alert, profile.problems)
    if server.row and is_spoiled(server.row):
        yield Alert(f"The profiled point is not valid. {hide_text(server.row['invalid_reason'] or '')}")
    for phase, step in steps.items():
        slowest, *others = profile.slowest_first(phase)
        if others:
            yield (
                f"The {phase} steps are those of {slowest.name}, the slowest of {len(others) + 1} ranks. "
                f"Outside communication it takes {_ms(slowest.mean(phase).own_ms)} ms, and the fastest takes "
                f"{_ms(others[-1].mean(phase).own_ms)} ms."
            )
        if step.count < _FEW_STEPS:
            yield f"The figures for {phase} steps rest on only {step.count} of them."
    rank = profile.slowest_first(next(iter(steps)))[0]
    if rank.stalls_ms:
        stalls = counted(len(rank.stalls_ms), "stalled step")
        yield f"The means leave out {stalls} of {_ms(sum(rank.stalls_ms))} ms in all."
    in_steps = sum(step.count * step.ms for step in rank.shapes.values())
    if (waiting := rank.between_ms / (rank.between_ms + in_steps)) > _NOTABLE_WAIT:
        yield f"For {waiting:.0%} of the time the GPU was between steps, and may have had no request."
    yield _unclassed(steps)
    if server.row and Phase.DECODE in steps and not is_pipelined(server.row):
        yield _overhead(server)


def _unclassed(steps: Mapping[Phase, MeanStep]) -> str:
    worst = max(steps.values(), key=lambda step: step.unclassed_share)
    text = f"{worst.unclassed_share:.1%} of kernel time has no class"
    if worst.unclassed_share <= _MAX_UNCLASSED:
        return f"{text}."
    kernel = next(kernel for kernel in _largest(worst) if kernel.kind == UNCLASSED)
    return Alert(f"{text}, above all {_short(kernel.name)}. Class it with `explain --kernels FILE`.")


def _overhead(server: Profiled) -> str:
    if server.unprofiled_ms is None:
        return "Too few tokens came before the profiler began to show what it costs. Raise profile.after_s."
    overhead = server.profile.step(Phase.DECODE).median_ms / server.unprofiled_ms - 1
    text = (
        f"The median profiled decode step is {abs(overhead):.1%} {'longer' if overhead >= 0 else 'shorter'} "
        f"than the {_ms(server.unprofiled_ms)} ms that the client saw before the profiler began."
    )
    return Alert(f"{text} Some of the GPU's waiting is the profiler's doing.") if server.is_slowed else text


def _tables_of(phase: Phase, step: MeanStep) -> list[Table]:
    longest = max(step.kinds.values())
    parts: list[Record] = [
        {
            "Part": _title(kind),
            "Time, ms": Numeric(_ms(ms)),
            "Share": Numeric(f"{ms / step.ms:.1%}"),
            "Chart": _bar(ms, longest),
        }
        for kind, ms in step.kinds.items()
        if ms >= _VISIBLE_MS
    ]
    parts.append({"Part": "The whole step", "Time, ms": Numeric(_ms(step.ms)), "Share": None, "Chart": None})
    kernels: list[Record] = [
        {
            "Job": kernel.job,
            "Time, ms": Numeric(_ms(step.kernels[kernel])),
            "Kernel": Code(_short(kernel.name)),
        }
        for kernel in _largest(step)[:_MAX_KERNELS]
    ]
    return [
        Table.of(f"A {phase} step{_size(step)}, as the mean of {step.count:,}", parts),
        Table.of(f"The longest kernels of a {phase} step", kernels),
    ]


def _tables_between(change: Change, before: str, after: str) -> list[Table]:
    longest = max(*map(abs, change.causes.values()), abs(change.ms), _LEAST_SCALE * change.before.ms)

    def figures(old: float, new: float) -> Record:
        return {
            "Before, ms": Numeric(_ms(old)),
            "After, ms": Numeric(_ms(new)),
            "Change, ms": Numeric(f"{new - old:+z,.2f}"),
        }

    times = {_title(k): (change.before.kinds.get(k, 0), change.after.kinds.get(k, 0)) for k in change.causes}
    times["The whole step"] = change.before.ms, change.after.ms
    parts: list[Record] = [
        {"Part": title, **figures(old, new), "Chart (█ slower, ░ faster)": _bar(new - old, longest)}
        for title, (old, new) in times.items()
        if max(old, new) >= _VISIBLE_MS
    ]
    kernels: list[Record] = [
        {
            "Job": each.kernel.job,
            **figures(sum(each.before.values()), sum(each.after.values())),
            "Kernel": Code(_renaming(each)),
        }
        for each in change.kernels[:_MAX_KERNELS]
        if abs(each.ms) >= max(_VISIBLE_MS, _LEAST_KERNEL_SHARE * abs(change.ms))
    ]
    counts = f"{counted(change.before.count, 'step')} of {before} to {change.after.count:,} of {after}"
    return [
        Table.of(f"A {change.phase} step{_size(change.after)}, from {counts}", parts),
        Table.of(f"The kernels of a {change.phase} step that changed most", kernels),
    ]


def _renaming(change: KernelChange) -> str:
    if change.before.keys() == change.after.keys():
        return _short(change.kernel.name)
    before, after = (
        some([_short(k.name) for k in side], 1) or "none" for side in (change.before, change.after)
    )
    return f"{before} → {after}"


def _step_json(profile: Profile, phase: Phase, step: MeanStep) -> Json:
    return {
        "rank": profile.slowest_first(phase)[0].name,
        "steps": step.count,
        "requests": step.requests,
        "prompt_tokens": step.prompt_tokens,
        "step_ms": step.ms,
        "launches": step.launches,
        "idle_in_model_ms": step.kernels.get(IDLE_IN_MODEL, 0),
        "unclassed_share": step.unclassed_share,
        "parts": [{"kind": kind, "ms": ms} for kind, ms in step.kinds.items()],
        "kernels": [kernel._asdict() | {"ms": step.kernels[kernel]} for kernel in _largest(step)],
    }


def _change_json(change: Change, before: Profile, after: Profile) -> Json:
    kernels = [
        {
            "kind": each.kernel.kind,
            "job": each.kernel.job,
            "before": [kernel.name for kernel in each.before],
            "after": [kernel.name for kernel in each.after],
            "change_ms": each.ms,
        }
        for each in change.kernels
    ]
    return {
        "phase": change.phase,
        "change_ms": change.ms,
        "is_clear": change.is_clear,
        "causes": [{"kind": kind, "change_ms": ms} for kind, ms in change.causes.items()],
        "kernels": kernels,
        "before": _step_json(before, change.phase, change.before),
        "after": _step_json(after, change.phase, change.after),
    }


def _largest(step: MeanStep) -> list[Kernel]:
    kernels = (kernel for kernel in step.kernels if kernel not in PAUSES)
    return sorted(kernels, key=lambda kernel: -step.kernels[kernel])


def _size(step: MeanStep) -> str:
    sizes = {"prompt token": step.prompt_tokens, "request": step.requests}
    text = " and ".join(counted(round(size), noun) for noun, size in sizes.items() if size)
    return text and f" of {text}"


def _title(kind: str) -> str:
    text = _TITLES.get(kind, kind).removeprefix("the ")
    return text[0].upper() + text[1:]


def _place(kind: str) -> str:
    return _TITLES[kind] if kind == IDLE else f"in {_TITLES.get(kind, kind)}"


def _ms(ms: float) -> str:
    return f"{ms:,.2f}"


def _bar(ms: float, longest: float) -> str:
    return ("█" if ms > 0 else "░") * round(_BAR * abs(ms) / longest) or "·"


def _short(name: str) -> str:
    """A name may run to thousands of characters of template arguments."""
    name = _BOILERPLATE.sub("", name)
    return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 1]}…"
