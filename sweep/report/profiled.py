"""Finds the profiles of a run, and the ones that are to be compared with each other."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sweep.analysis.names import Names, arm_name, load_name, workload_name
from sweep.analysis.rows import failed, succeeded
from sweep.analysis.settings import differences
from sweep.columns import PointRow
from sweep.core.errors import UsageError
from sweep.core.redact import hide_text
from sweep.profiles.classes import IDLE, Rule
from sweep.profiles.profile import Profile, read_profile, traces_in
from sweep.profiles.steps import Phase
from sweep.store.files import DamagedFile
from sweep.store.results import Results

_MIN_GAPS = 5
_MAX_OVERHEAD = 0.1


@dataclass(frozen=True)
class Profiled:
    """A server and its profile. Traces that were taken by hand have no row."""

    name: str
    profile: Profile
    row: PointRow | None = None
    point: str = ""
    unprofiled_ms: float | None = None  # a decode step, as the client saw it before the profiler began
    is_baseline: bool = False  # of its own run

    @property
    def is_slowed(self) -> bool:
        """Whether the profiler made the GPU wait. A step may also be longer because its batch has grown.

        Both times are medians, since a mean would blame the profiler for the server's own stalls.
        """
        if self.unprofiled_ms is None:
            return False
        step = self.profile.step(Phase.DECODE)
        waiting_ms = min(step.median_ms - self.unprofiled_ms, step.kinds.get(IDLE, 0))
        return waiting_ms > _MAX_OVERHEAD * self.unprofiled_ms


Subject = tuple[Profiled] | tuple[Profiled, Profiled]  # one server, or a baseline and its rival


def subjects_of(results: Results, rules: tuple[Rule, ...]) -> list[Subject]:
    """Each arm against the baseline, and then each profile that has no partner. The newest come first."""
    found = _profiles_of(results, rules)
    baselines = [each for each in found if each.is_baseline]
    pairs = _pairs(baselines, [each for each in found if not each.is_baseline])
    paired = {id(each) for pair in pairs for each in pair}
    alone = [each for each in found if id(each) not in paired and each.row and succeeded([each.row])]
    return [*pairs, *((each,) for each in alone)]


def subjects_at(path: Path, other: Path | None, rules: tuple[Rule, ...]) -> list[Subject]:
    """A path is a run, a folder of traces or one trace."""
    if other is None:
        return subjects_of(_open(path), rules) if _is_run(path) else [(_by_hand(path, rules),)]
    before, after = (
        _profiles_of(_open(each), rules, run_name=str(each)) if _is_run(each) else [_by_hand(each, rules)]
        for each in (path, other)
    )
    if not (pairs := _pairs(before, after)):
        raise UsageError(
            f"The runs have no profiled load in common: {path} has {_load_of(before[0])}, "
            f"and {other} has {_load_of(after[0])}."
        )
    return pairs


def is_pipelined(row: PointRow) -> bool:
    """A pipeline's stage takes a step for each of several batches between two tokens of one request."""
    return (row["pp"] or 1) > 1


def _is_run(path: Path) -> bool:
    return (path / "points.parquet").exists()


def _open(path: Path) -> Results:
    results = Results.open(path)
    if not results.profiled:
        raise UsageError(f"{path} has no profile. Run one of its points with profile.seconds=1.")
    if not succeeded(results.profiled):
        raise UsageError(f"The profile in {path} failed: {results.profiled[-1]['error']}")
    return results


def _by_hand(path: Path, rules: tuple[Rule, ...]) -> Profiled:
    if not traces_in(path):
        raise UsageError(f"{path} is not a results directory, a folder of traces or a .json.gz trace.")
    return Profiled(str(path), read_profile(path, rules))


def _profiles_of(results: Results, rules: tuple[Rule, ...], run_name: str = "") -> list[Profiled]:
    names = Names(results.profiled, arms=results.run.arms)

    def name_of(row: PointRow) -> str:
        if not run_name:
            return arm_name(row)
        return f"{run_name} ({arm})" if (arm := names.arm(row)) else run_name

    def profiled(row: PointRow) -> Profiled:
        if failed([row]):
            problem = f"Its profile failed: {hide_text(row['error'] or row['status'])}"
            profile, unprofiled_ms = Profile([], [problem]), None
        else:
            profile = read_profile(results.directory / "profiles" / row["row_id"], rules)
            unprofiled_ms = _unprofiled_ms(results, row)
        is_baseline = results.run.arms[0] in row["arms"]
        return Profiled(name_of(row), profile, row, names.point([row]), unprofiled_ms, is_baseline)

    return list(map(profiled, reversed(results.profiled)))


def _load_of(profiled: Profiled) -> str | None:
    return profiled.row and f"{workload_name(profiled.row)} {load_name(profiled.row)}"


def _pairs(baselines: Sequence[Profiled], rivals: Sequence[Profiled]) -> list[Subject]:
    """Each rival with the baseline of the same load that differs least from it."""

    def distance(baseline: Profiled, rival: Profiled) -> tuple[int, bool, bool]:
        old, new = baseline.row, rival.row
        settings = len(differences([old], [new])) if old and new else 0
        is_namesake = old and new and old["arm"] == new["arm"]
        return settings, not is_namesake, not baseline.is_baseline

    pairs: list[Subject] = []
    for rival in rivals:
        alike = [
            each for each in baselines if not (each.row and rival.row) or _load_of(each) == _load_of(rival)
        ]
        if alike:
            pairs.append((min(alike, key=lambda each: distance(each, rival)), rival))
    return pairs


def _unprofiled_ms(results: Results, row: PointRow) -> float | None:
    """The median gap between chunks, which prefill steps seldom lengthen. A chunk may hold several steps."""
    if is_pipelined(row):
        return None
    after_s, _ = json.loads(str(row["load"]))["profile"]
    try:
        requests = results.requests(row, ["start_s", "ttft_ms", "itl_ms"])
    except DamagedFile:
        return None
    gaps = []
    for request in requests.to_pylist():
        if request["itl_ms"] and request["start_s"] is not None:
            own = np.array(request["itl_ms"])
            gaps += own[request["start_s"] + (request["ttft_ms"] + own.cumsum()) / 1000 < after_s].tolist()
    if len(gaps) < _MIN_GAPS:
        return None
    steps = max(round((row["tokens_per_chunk"] or 1) / (row["acceptance_length"] or 1)), 1)
    return float(np.median(gaps)) / steps
