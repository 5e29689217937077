"""Gives each comparison its verdict. They are judged together, as each depends on how many there are."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweep.columns import EvalRow, PointRow
from sweep.metrics import higher_is_better, metric_of
from sweep.report import statistics
from sweep.report.formatting import or_whole_server
from sweep.report.matching import Match, between_arms
from sweep.report.rows import (
    average,
    distinct,
    in_grid_order,
    metric_values,
    succeeded,
)
from sweep.report.statistics import Estimate, Standard, Verdict
from sweep.status import Status
from sweep.store.results import Results


@dataclass(frozen=True)
class SpeedChange:
    match: Match[PointRow]
    metric: str
    baseline: float | None
    candidate: float | None
    repeats: int
    estimate: Estimate | None

    @property
    def relative(self) -> float | None:
        if self.match.same_server or not (self.baseline and self.candidate):
            return None
        return self.candidate / self.baseline - 1

    def verdict(self, standard: Standard) -> Verdict:
        if self.match.same_server:
            return Verdict.SAME_SERVER
        if self.estimate is None:
            return Verdict.ONE_REPEAT if self.repeats else Verdict.NOT_MEASURED
        return standard.verdict(self.estimate, higher_is_better=higher_is_better(self.metric))


@dataclass(frozen=True)
class AccuracyChange:
    match: Match[EvalRow]
    questions: int = 0  # that both sides were asked
    lost: int = 0  # right only on the baseline
    gained: int = 0  # right only on the candidate

    def verdict(self, standard: Standard) -> Verdict:
        if self.match.same_server:
            return Verdict.SAME_SERVER
        return standard.accuracy_verdict(self.lost, self.gained) if self.questions else Verdict.NOT_MEASURED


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
    points: Sequence[Match[PointRow]], evals: Sequence[Match[EvalRow]], a: Results, b: Results, paired: bool
) -> Verdicts:
    """The baselines come from run `a`. The candidates, the metrics and the margin come from `b`."""
    metrics = distinct(or_whole_server(column, b.points) for column in b.run.deciding_metrics)
    speed = [_speed_change(match, metric, paired) for match in points for metric in metrics]
    accuracy = [_accuracy_change(match, a, b) for match in evals]
    # Only a comparison that could end in a false verdict counts against the others.
    comparisons = sum(change.estimate is not None for change in speed)
    comparisons += sum(change.lost + change.gained > 0 for change in accuracy)
    return Verdicts(speed, accuracy, Standard(b.run.margin, max(comparisons, 1)))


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
    return SpeedChange(match, metric, average(before, metric), average(after, metric), repeats, estimate)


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
    """Whether each question was answered correctly. An eval that broke off counts for nothing."""
    answers = results.answers(row) if row["status"] in (Status.OK, Status.CHECK_FAILED) else []
    return {(one["question"], one["expected"]): one["correct"] for one in answers if one["phase"] == "batch"}
