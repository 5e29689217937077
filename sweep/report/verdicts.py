"""Judges every match of a report together, since each verdict depends on how many there are."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweep.report import statistics
from sweep.report.figures import higher_is_better, or_whole_server
from sweep.report.matching import Match, between_arms
from sweep.report.rows import average, distinct, in_grid_order, succeeded, value
from sweep.report.statistics import Estimate, Standard, Verdict
from sweep.store.files import Row
from sweep.store.results import Results


@dataclass(frozen=True)
class SpeedChange:
    match: Match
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
    match: Match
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
        changes: list[SpeedChange | AccuracyChange] = [*self.speed, *self.accuracy]
        return [change.verdict(self.standard) for change in changes]


def judge_arms(results: Results) -> Verdicts:
    points = between_arms(in_grid_order(results.points), results.run.arms)
    return judge(points, between_arms(results.evals, results.run.arms), results, results)


def judge(
    points: Sequence[Match], checks: Sequence[Match], a: Results, b: Results, *, paired: bool = True
) -> Verdicts:
    """The baselines' rows are from `a` and the candidates' from `b`, which also sets the rules."""
    metrics = distinct(or_whole_server(column, b.points) for column in b.run.deciding_metrics)
    speed = [_speed_change(match, metric, paired) for match in points for metric in metrics]
    accuracy = [_accuracy_change(match, a, b) for match in checks]
    # Only a comparison that could end in a false verdict counts against the others.
    comparisons = sum(change.estimate is not None for change in speed)
    comparisons += sum(change.lost + change.gained > 0 for change in accuracy)
    return Verdicts(speed, accuracy, Standard(b.run.margin, max(comparisons, 1)))


def _speed_change(match: Match, metric: str, paired: bool) -> SpeedChange:
    before, after = _with_figure(match.baseline, metric), _with_figure(match.candidate, metric)
    repeats = min(len(before), len(after))
    if paired:
        pairs = Match(match.arm, before, after).pairs()
        repeats = len(pairs)
        if pairs:
            before, after = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    estimate = None
    if repeats > 1 and not match.same_server:
        method = statistics.paired if paired else statistics.unpaired
        estimate = method([row[metric] for row in before], [row[metric] for row in after])
    return SpeedChange(match, metric, average(before, metric), average(after, metric), repeats, estimate)


def _with_figure(rows: Sequence[Row], metric: str) -> list[Row]:
    """A ratio needs a positive figure."""
    return [row for row in succeeded(rows) if (value(row, metric) or 0) > 0]


def _accuracy_change(match: Match, a: Results, b: Results) -> AccuracyChange:
    if match.same_server or not match.two_sided:
        return AccuracyChange(match)
    before, after = _marks(a, match.baseline[0]), _marks(b, match.candidate[0])
    marks = [(before[question], after[question]) for question in before.keys() & after.keys()]
    return AccuracyChange(match, len(marks), marks.count((True, False)), marks.count((False, True)))


def _marks(results: Results, check: Row) -> dict[tuple[int, str], bool]:
    """A check that broke off says nothing about the model's answers."""
    answers = results.answers(check) if check["status"] in ("ok", "check_failed") else []
    return {
        (row["question"], row["expected"]): bool(row["correct"]) for row in answers if row["phase"] == "batch"
    }
