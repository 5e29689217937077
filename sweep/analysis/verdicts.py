"""Matches the rows of two arms or runs, and gives each change its verdict.

The changes are judged together, as each verdict depends on how many there are.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from math import isclose
from statistics import fmean
from typing import Generic, NamedTuple, TypeVar

from sweep.analysis import statistics
from sweep.analysis.best import Dot, height_at
from sweep.analysis.divergence import MAX_DRIFT, Drift, drift_of, has_logprobs
from sweep.analysis.rows import (
    average,
    distinct,
    grouped,
    in_grid_order,
    method_of,
    metric_values,
    or_whole_server,
)
from sweep.analysis.settings import work_differences
from sweep.analysis.statistics import Estimate, Standard, StoppingRule, Verdict
from sweep.analysis.validity import is_spoiled, valid_rows
from sweep.columns import AnswerRow, EvalRow, PointRow
from sweep.columns.evals import is_cut_off, mark_of
from sweep.columns.meaning import higher_is_better, metric_of
from sweep.core.errors import Status

_MIN_EXTRA_DROPPED = 0.001
_SAME_MARK = 0.01  # another kernel's rounding can move every text's perplexity a little, all in one direction
Compared = TypeVar("Compared", bound=PointRow | EvalRow, covariant=True)


@dataclass(frozen=True)
class Match(Generic[Compared]):
    """All the repeats of one point or eval, on both sides. A side that has not run is empty."""

    arm: str  # the candidate's
    baseline: Sequence[Compared]
    candidate: Sequence[Compared]

    @property
    def rows(self) -> list[Compared]:
        return [*self.baseline, *self.candidate]

    @property
    def two_sided(self) -> bool:
        return bool(self.baseline and self.candidate)

    @property
    def same_server(self) -> bool:
        """Arms that resolve to one server share their rows."""
        return self.two_sided and self.baseline[0] is self.candidate[0]

    def pairs(self) -> list[tuple[Compared, Compared]]:
        candidates = {row["repeat"]: row for row in self.candidate}
        return [(row, candidates[row["repeat"]]) for row in self.baseline if row["repeat"] in candidates]


def of_arm(rows: Sequence[Compared], arm: str) -> list[Compared]:
    return [row for row in rows if arm in row["arms"]]


def place_of(row: PointRow | EvalRow) -> tuple[object, ...]:
    """What two rows must share to be compared. Scores need the same eval and the same protocol."""
    if "eval" in row:
        return row["cell_id"], row["eval"], row["protocol"]
    return row["cell_id"], method_of(row)


def match(arm: str, baseline: Sequence[Compared], candidate: Sequence[Compared]) -> list[Match[Compared]]:
    before, after = grouped(baseline, place_of), grouped(candidate, place_of)
    return [Match(arm, before.get(place, []), after.get(place, [])) for place in before | after]


def between_arms(rows: Sequence[Compared], arms: Sequence[str]) -> list[Match[Compared]]:
    return [found for arm in arms[1:] for found in match(arm, of_arm(rows, arms[0]), of_arm(rows, arm))]


@dataclass(frozen=True)
class Side:
    """The rows on one side of a comparison. They may be a whole run, or any part of one or of several."""

    name: str
    arms: Sequence[str]
    points: Sequence[PointRow]
    evals: Sequence[EvalRow]
    answers: Callable[[EvalRow], Sequence[AnswerRow]]
    failures: Collection[str]  # the ids of the rows that failed or are invalid, unless a search excuses them
    limits: Mapping[str, float]
    unfinished: int = 0  # the points and evals that have yet to run


@dataclass(frozen=True)
class Criteria:
    metrics: Sequence[str]
    margin: float  # a relative change this small counts as equivalent
    threshold: float | None = None  # judges a change that has no interval; without it there is no verdict
    chosen_from: int = 1  # the best of so many baselines is flattered by luck, so a verdict needs more proof
    stopping: StoppingRule | None = None
    max_drift: float = MAX_DRIFT


@dataclass(frozen=True)
class SpeedChange:
    match: Match[PointRow]
    metric: str
    baseline: float | None
    candidate: float | None
    repeats: int
    estimate: Estimate | None
    other_work: Sequence[str] = ()  # the load settings that differ

    @property
    def relative(self) -> float | None:
        if self.match.same_server or not (self.baseline and self.candidate):
            return None
        return self.candidate / self.baseline - 1

    def verdict(self, standard: Standard) -> Verdict:
        if self.match.same_server:
            return Verdict.SAME_SERVER
        if not self.repeats:
            return Verdict.INVALID if any(map(is_spoiled, self.match.rows)) else Verdict.NOT_MEASURED
        before, after = valid_rows(self.match.baseline), valid_rows(self.match.candidate)
        if self.other_work or drops_more(before, after):
            return Verdict.NOT_COMPARABLE
        # A server that drops requests looks faster for it.
        if drops_more(after, before):
            return Verdict.WORSE
        if self.estimate is None:
            return self.by_threshold(standard)
        return standard.verdict(self.estimate, higher_is_better=higher_is_better(self.metric))

    def is_open(self, standard: Standard) -> bool:
        """Whether its verdict waits for more repeats. They would not help if none so far could be used."""
        return self.verdict(replace(standard, threshold=None)) in (Verdict.INCONCLUSIVE, Verdict.ONE_REPEAT)

    def by_threshold(self, standard: Standard) -> Verdict:
        return standard.threshold_verdict(self.relative or 0, higher_is_better=higher_is_better(self.metric))


@dataclass(frozen=True)
class AccuracyChange:
    match: Match[EvalRow]
    questions: int = 0  # that both sides answered
    lost: int = 0  # answered better by the baseline
    gained: int = 0  # answered better by the candidate
    gain: float = 0  # the change in the mean mark of all the questions
    # A reply that ran out of tokens is not wrong, so these are in neither `lost` nor `gained`.
    cut_off: int = 0  # answered better by the baseline, only because the candidate ran out
    recovered: int = 0  # the reverse
    unfinished: int = 0  # on which one side or both ran out every time

    def verdict(self, standard: Standard) -> Verdict:
        if self.match.same_server:
            return Verdict.SAME_SERVER
        if not self.questions:
            return Verdict.NOT_MEASURED
        verdict = standard.accuracy_verdict(self.lost, self.gained, self.questions - self.unfinished)
        losses, gains = self.lost + self.cut_off, self.gained + self.recovered
        overall = standard.accuracy_verdict(losses, gains, self.questions)
        if verdict == Verdict.WORSE or overall != Verdict.WORSE:
            return verdict
        return Verdict.CUT_OFF if self.cut_off - self.recovered > self.lost - self.gained else Verdict.WORSE


@dataclass(frozen=True)
class DriftChange:
    match: Match[EvalRow]
    drift: Drift | None = None

    def verdict(self, standard: Standard) -> Verdict:
        if self.match.same_server:
            return Verdict.SAME_SERVER
        if not self.drift:
            return Verdict.NOT_MEASURED
        return Verdict.DRIFTED if self.drift.paths_beyond_limit else Verdict.WITHIN_THRESHOLD


@dataclass(frozen=True)
class FrontierChange:
    """The two sides' frontiers for one workload."""

    title: str
    interactivity: str
    metric: str
    a: list[Dot]
    b: list[Dot]

    @property
    def changes(self) -> dict[float, float]:
        """B against A, at each measured interactivity that both sides span."""
        low, high = max(self.a[-1].x, self.b[-1].x), min(self.a[0].x, self.b[0].x)
        levels = sorted({dot.x for dot in self.a + self.b if low <= dot.x <= high})
        return {x: height_at(self.b, x)[0] / height_at(self.a, x)[0] - 1 for x in levels}

    @property
    def other_work(self) -> list[str]:
        return work_differences((dot.rows[0] for dot in self.a), (dot.rows[0] for dot in self.b))


@dataclass(frozen=True)
class Verdicts:
    speed: list[SpeedChange]
    accuracy: list[AccuracyChange]
    drift: list[DriftChange]
    standard: Standard

    def all(self) -> list[Verdict]:
        return [change.verdict(self.standard) for change in self.speed + self.accuracy + self.drift]

    def worse_evals(self) -> list[EvalRow]:
        """The candidates' rows whose answers got worse, or drifted."""
        bad = (Verdict.WORSE, Verdict.CUT_OFF, Verdict.DRIFTED)
        changes = (change for change in self.accuracy + self.drift if change.verdict(self.standard) in bad)
        return [row for change in changes for row in change.match.candidate]


@dataclass(frozen=True)
class Comparison:
    """`points` and `evals` include those that only one side has."""

    baseline: Side
    candidate: Side
    points: list[Match[PointRow]]
    evals: list[Match[EvalRow]]
    verdicts: Verdicts
    paired: bool  # each repeat booted both sides in turn, on the same GPUs
    # Those of two GPU types, engines or models. Each has layouts of its own, so neither needs the other's.
    frontiers: Sequence[FrontierChange] | None = None


def compare_arms(run: Side, criteria: Criteria) -> Comparison:
    """Compares each later arm with the first."""
    points, evals = between_arms(in_grid_order(run.points), run.arms), between_arms(run.evals, run.arms)
    return Comparison(run, run, points, evals, _judge(points, evals, run, run, criteria, True), paired=True)


def compare_sides(baseline: Side, candidate: Side, criteria: Criteria, *, paired: bool = False) -> Comparison:
    arms = matching_arms(baseline.arms, candidate.arms)
    points = _matches(in_grid_order(baseline.points), in_grid_order(candidate.points), arms)
    evals = _matches(baseline.evals, candidate.evals, arms)
    shared = [one for one in points if one.two_sided], [one for one in evals if one.two_sided]
    verdicts = _judge(*shared, baseline, candidate, criteria, paired)
    return Comparison(baseline, candidate, points, evals, verdicts, paired)


def matching_arms(baseline: Sequence[str], candidate: Sequence[str]) -> dict[str, str]:
    """For each arm of the candidate, the arm of the baseline that it is compared with."""
    if len(baseline) == len(candidate) == 1:
        return {candidate[0]: baseline[0]}
    return {arm: arm for arm in (*baseline, *candidate)}


def dropped_share(rows: Sequence[PointRow | EvalRow]) -> float:
    """The share of the requests that failed, or did not fit the server's context."""
    dropped = sum(row.get("failed") or 0 for row in rows)
    dropped += sum(row.get("over_context") or 0 for row in rows if "eval" not in row)
    answered = (row["questions"] if "eval" in row else row["completed"] for row in rows)
    return dropped and dropped / (dropped + sum(filter(None, answered)))


def drops_more(rows: Sequence[PointRow | EvalRow], others: Sequence[PointRow | EvalRow]) -> bool:
    """Where both sides drop some, the counts vary by chance, so it takes half as many again."""
    usual = dropped_share(others)
    return dropped_share(rows) - usual > max(_MIN_EXTRA_DROPPED, usual / 2)


def is_graded(row: EvalRow) -> bool:
    """Whether an eval ran to its end, whatever its score."""
    has_result = row["score"] is not None or has_logprobs(row)
    return row["status"] in (Status.OK, Status.CHECK_FAILED) and has_result


def _matches(
    before: Sequence[Compared], after: Sequence[Compared], arms: Mapping[str, str]
) -> list[Match[Compared]]:
    """Matches the rows arm by arm. A server that several arms share is compared only once."""
    # Without copies, a run that is compared with itself would look like arms that share a server.
    after = [copy(row) for row in after]
    found = [one for arm, old in arms.items() for one in match(arm, of_arm(before, old), of_arm(after, arm))]
    unique: dict[tuple[int, ...], Match[Compared]] = {}
    for one in found:
        unique.setdefault(tuple(map(id, one.rows)), one)
    return list(unique.values())


def _judge(
    points: Sequence[Match[PointRow]],
    evals: Sequence[Match[EvalRow]],
    a: Side,
    b: Side,
    criteria: Criteria,
    paired: bool,
) -> Verdicts:
    metrics = distinct(or_whole_server(column, b.points) for column in criteria.metrics)
    speed = [_speed_change(match, metric, paired) for match in points for metric in metrics]
    accuracy = [_accuracy_change(match, a, b) for match in evals if not any(map(has_logprobs, match.rows))]
    drift = [_drift_change(match, a, b, criteria) for match in evals if any(map(has_logprobs, match.rows))]
    # Only a comparison that could end in a false verdict counts against the others.
    comparisons = sum(change.estimate is not None for change in speed)
    comparisons += sum(any((one.lost, one.gained, one.cut_off, one.recovered)) for one in accuracy)
    comparisons = max(comparisons, 1) * criteria.chosen_from
    standard = Standard(criteria.margin, comparisons, criteria.threshold, criteria.stopping)
    return Verdicts(speed, accuracy, drift, standard)


def _speed_change(match: Match[PointRow], metric: str, paired: bool) -> SpeedChange:
    before, after = _with_value(match.baseline, metric), _with_value(match.candidate, metric)
    repeats = min(len(before), len(after))
    if paired:
        pairs = Match(match.arm, before, after).pairs()
        repeats = len(pairs)
        if pairs:
            before, after = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    estimate = None
    if repeats > 1 and not match.same_server:
        method = statistics.paired if paired else statistics.unpaired
        estimate = method(metric_values(before, metric), metric_values(after, metric))
    averages = average(before, metric), average(after, metric)
    return SpeedChange(match, metric, *averages, repeats, estimate, work_differences(before, after, metric))


def _with_value(rows: Sequence[PointRow], metric: str) -> list[PointRow]:
    """The rows that can be part of a ratio: those that are valid and have a positive value."""
    return [row for row in valid_rows(rows) if (metric_of(row, metric) or 0) > 0]


def _drift_change(match: Match[EvalRow], a: Side, b: Side, criteria: Criteria) -> DriftChange:
    if match.same_server or not match.two_sided:
        return DriftChange(match)
    before, after = match.baseline[0], match.candidate[0]
    # A baseline that failed for differing from itself would excuse any candidate.
    if before["status"] != Status.OK or not is_graded(after):
        return DriftChange(match)
    return DriftChange(match, drift_of(a.answers(before), b.answers(after), criteria.max_drift))


def _accuracy_change(match: Match[EvalRow], a: Side, b: Side) -> AccuracyChange:
    if match.same_server or not match.two_sided:
        return AccuracyChange(match)
    before, after = _marks(a, match.baseline[0]), _marks(b, match.candidate[0])
    pairs = [(before[question], after[question]) for question in before.keys() & after.keys()]
    moved = [(old, new) for old, new in pairs if not isclose(old.right, new.right, rel_tol=_SAME_MARK)]
    fell = [new.wrong > old.wrong for old, new in moved if new.right < old.right]
    rose = [new.wrong < old.wrong for old, new in moved if new.right > old.right]
    return AccuracyChange(
        match,
        questions=len(pairs),
        lost=sum(fell),
        gained=sum(rose),
        gain=fmean([new.right - old.right for old, new in pairs] or [0]),
        cut_off=fell.count(False),
        recovered=rose.count(False),
        unfinished=sum(old.is_cut_off or new.is_cut_off for old, new in pairs),
    )


class _Mark(NamedTuple):
    """Shares of a question's full mark. What is neither right nor wrong ran out of tokens."""

    right: float
    wrong: float
    is_cut_off: bool

    @classmethod
    def of(cls, repeats: Sequence[AnswerRow]) -> "_Mark":
        wrong = fmean(0 if is_cut_off(one) else 1 - mark_of(one) for one in repeats)
        return cls(fmean(map(mark_of, repeats)), wrong, all(map(is_cut_off, repeats)))


def _marks(side: Side, row: EvalRow) -> dict[tuple[int, str], _Mark]:
    """Each question's mark. A request or an eval that broke off is left out.

    A question's repeats give one mark. They are not independent, and at temperature 0 they are all the same.
    """
    answers = side.answers(row) if is_graded(row) else []
    marked = (one for one in answers if one["phase"] == "batch" and one["error"] is None)
    repeats = grouped(marked, lambda one: (one["question"], one["expected"]))
    return {question: _Mark.of(alike) for question, alike in repeats.items()}
