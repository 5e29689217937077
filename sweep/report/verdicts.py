"""Gives each comparison its verdict. They are judged together, as each depends on how many there are."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweep.analysis import statistics
from sweep.analysis.fairness import drops_more, load_differences
from sweep.analysis.matching import Match, between_arms
from sweep.analysis.rows import (
    average,
    distinct,
    in_grid_order,
    metric_values,
    succeeded,
)
from sweep.analysis.statistics import Estimate, Standard, Verdict
from sweep.columns import EvalRow, PointRow
from sweep.metrics import fault_of, higher_is_better, metric_of
from sweep.report.formatting import or_whole_server
from sweep.status import Fault, Status
from sweep.store.results import Results


@dataclass(frozen=True)
class SpeedChange:
    match: Match[PointRow]
    metric: str
    baseline: float | None
    candidate: float | None
    repeats: int
    estimate: Estimate | None
    other_load: Sequence[str] = ()  # the settings in which the sides were given different work

    @property
    def relative(self) -> float | None:
        if self.match.same_server or not (self.baseline and self.candidate):
            return None
        return self.candidate / self.baseline - 1

    def verdict(self, standard: Standard) -> Verdict:
        if self.match.same_server:
            return Verdict.SAME_SERVER
        if not self.repeats:
            return Verdict.NOT_MEASURED
        before, after = succeeded(self.match.baseline), succeeded(self.match.candidate)
        # A server that drops requests looks faster for it.
        if drops_more(after, before):
            return Verdict.WORSE
        if self.other_load or drops_more(before, after):
            return Verdict.NOT_COMPARABLE
        if self.estimate is None:
            verdict = self.by_threshold(standard)
        else:
            verdict = standard.verdict(self.estimate, higher_is_better=higher_is_better(self.metric))
        # A client that cannot keep up only makes its side look worse, so a side that won anyway has won.
        losers = {Verdict.BETTER: before, Verdict.WORSE: after}.get(verdict, before + after)
        if verdict != Verdict.ONE_REPEAT and Fault.CLIENT in map(fault_of, losers):
            return Verdict.CLIENT_LIMITED
        return verdict

    def by_threshold(self, standard: Standard) -> Verdict:
        return standard.threshold_verdict(self.relative or 0, higher_is_better=higher_is_better(self.metric))


@dataclass(frozen=True)
class AccuracyChange:
    match: Match[EvalRow]
    questions: int = 0  # that both sides answered
    lost: int = 0  # right only on the baseline
    gained: int = 0  # right only on the candidate

    def verdict(self, standard: Standard) -> Verdict:
        if self.match.same_server:
            return Verdict.SAME_SERVER
        if not self.questions:
            return Verdict.NOT_MEASURED
        return standard.accuracy_verdict(self.lost, self.gained, self.questions)


@dataclass(frozen=True)
class Verdicts:
    speed: list[SpeedChange]
    accuracy: list[AccuracyChange]
    standard: Standard

    def all(self) -> list[Verdict]:
        return [change.verdict(self.standard) for change in self.speed + self.accuracy]


def judge_arms(results: Results) -> Verdicts:
    points = between_arms(in_grid_order(results.points), results.run.arms)
    return judge(points, between_arms(results.evals, results.run.arms), results, results, paired=True)


def judge(
    points: Sequence[Match[PointRow]],
    evals: Sequence[Match[EvalRow]],
    a: Results,
    b: Results,
    paired: bool,
    threshold: float | None = None,
) -> Verdicts:
    """The baselines come from run `a`. The candidates, the metrics and the margin come from `b`."""
    metrics = distinct(or_whole_server(column, b.points) for column in b.run.deciding_metrics)
    speed = [_speed_change(match, metric, paired) for match in points for metric in metrics]
    accuracy = [_accuracy_change(match, a, b) for match in evals]
    # Only a comparison that could end in a false verdict counts against the others.
    comparisons = sum(change.estimate is not None for change in speed)
    comparisons += sum(change.lost + change.gained > 0 for change in accuracy)
    return Verdicts(speed, accuracy, Standard(b.run.margin, max(comparisons, 1), threshold))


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
    return SpeedChange(match, metric, *averages, repeats, estimate, load_differences(before, after))


def _with_value(rows: Sequence[PointRow], metric: str) -> list[PointRow]:
    """The rows that can be part of a ratio: those that succeeded and have a positive value."""
    return [row for row in succeeded(rows) if (metric_of(row, metric) or 0) > 0]


def _accuracy_change(match: Match[EvalRow], a: Results, b: Results) -> AccuracyChange:
    if match.same_server or not match.two_sided:
        return AccuracyChange(match)
    before, after = _correctness(a, match.baseline[0]), _correctness(b, match.candidate[0])
    pairs = [(before[question], after[question]) for question in before.keys() & after.keys()]
    return AccuracyChange(match, len(pairs), pairs.count((True, False)), pairs.count((False, True)))


def _correctness(results: Results, row: EvalRow) -> dict[tuple[int, str], bool]:
    """Whether each question was answered correctly. A request or an eval that broke off is left out."""
    graded = row["status"] in (Status.OK, Status.CHECK_FAILED) and row["score"] is not None
    return {
        (one["question"], one["expected"]): one["correct"]
        for one in (results.answers(row) if graded else [])
        if one["phase"] == "batch" and one["error"] is None
    }
