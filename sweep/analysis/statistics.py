"""Confidence intervals and verdicts. Each repeat is one sample; see docs/reference/judging.md."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

ERROR_RATE = 0.05  # the chance of any false "better" or "worse" in a whole report
MAX_FURTHER_REPEATS = 100
MIN_REPEATS = 3  # before the first look; the interval of two repeats is too wide to be worth one
# If runs differ by 1% at random, this is over 4 standard deviations from no change, and 3 from a 10% loss.
SINGLE_RUN_THRESHOLD = 0.06
_LARGE_SCORE_CHANGE = 0.1  # only too few questions can leave a change of this size in doubt
_MAX_LOG_RATIO = 50  # two wild repeats can give an interval that would overflow a float


class Verdict(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    CUT_OFF = "cut off more often"
    DRIFTED = "drifted"
    EQUIVALENT = "equivalent"
    INCONCLUSIVE = "inconclusive"
    NO_DIFFERENCE = "no significant difference"
    TOO_FEW = "too few questions to tell"
    WITHIN_THRESHOLD = "within the threshold"
    NOT_COMPARABLE = "not comparable"
    INVALID = "no verdict (invalid rows)"
    ONE_REPEAT = "no verdict (one repeat)"
    SAME_SERVER = "same server"
    NOT_MEASURED = "not measured"


@dataclass(frozen=True)
class Estimate:
    """The logarithm of candidate / baseline, from two repeats or more."""

    mean: float
    standard_error: float
    degrees_of_freedom: float
    repeats: int

    def interval(self, comparisons: int) -> tuple[float, float]:
        """The interval of the relative change, widened for the number of comparisons (Bonferroni)."""
        from scipy.special import stdtrit  # slow to import, and a run of one arm has no use for it

        critical = stdtrit(self.degrees_of_freedom, 1 - ERROR_RATE / comparisons / 2)
        reach = min(critical * self.standard_error, _MAX_LOG_RATIO)
        return math.expm1(self.mean - reach), math.expm1(self.mean + reach)

    def after(self, further: int) -> "Estimate":
        """What further repeats would give, if the change and the noise stayed as they are."""
        repeats = self.repeats + further
        return Estimate(
            self.mean,
            self.standard_error * math.sqrt(self.repeats / repeats),
            self.degrees_of_freedom * (repeats - 1) / (self.repeats - 1),
            repeats,
        )


def paired(baseline: Sequence[float], candidate: Sequence[float]) -> Estimate:
    """Student's t on the log ratio of each repeat's two measurements."""
    mean, variance = _log_mean([after / before for before, after in zip(baseline, candidate, strict=True)])
    return Estimate(mean, math.sqrt(variance), len(baseline) - 1, len(baseline))


def unpaired(baseline: Sequence[float], candidate: Sequence[float]) -> Estimate:
    """Welch's t on the logarithms."""
    (before, before_variance), (after, after_variance) = _log_mean(baseline), _log_mean(candidate)
    variance = before_variance + after_variance
    repeats = min(len(baseline), len(candidate))
    spread = before_variance**2 / (len(baseline) - 1) + after_variance**2 / (len(candidate) - 1)
    return Estimate(
        after - before, math.sqrt(variance), variance**2 / spread if spread else repeats - 1, repeats
    )


def _log_mean(samples: Sequence[float]) -> tuple[float, float]:
    """The mean of the logarithms, and the variance of that mean."""
    logs = [math.log(sample) for sample in samples]
    mean = sum(logs) / len(logs)
    return mean, sum((log - mean) ** 2 for log in logs) / (len(logs) - 1) / len(logs)


@dataclass(frozen=True)
class StoppingRule:
    """A run looks at its verdicts after each repeat from the third on, and stops once none is open."""

    max_repeats: int
    threshold: float  # a change whose whole interval is within this needs no more repeats

    @property
    def looks(self) -> int:
        return self.max_repeats - MIN_REPEATS + 1


@dataclass(frozen=True)
class Standard:
    """What a change must meet to earn a verdict."""

    margin: float
    comparisons: int
    threshold: float | None = None  # judges a change that has no interval; without it there is no verdict
    stopping: StoppingRule | None = None  # if the number of repeats depended on their results

    @property
    def looks(self) -> int:
        return self.stopping.looks if self.stopping else 1

    def interval(self, estimate: Estimate) -> tuple[float, float]:
        """Each look that the run might take is another chance of a false verdict, so all of them count."""
        return estimate.interval(self.comparisons * self.looks)

    def verdict(self, estimate: Estimate, *, higher_is_better: bool = True) -> Verdict:
        low, high = self.interval(estimate)
        if -self.margin <= low and high <= self.margin:
            return Verdict.EQUIVALENT
        if low <= 0 <= high or abs(math.expm1(estimate.mean)) <= self.margin:
            is_small = self.stopping and max(-low, high) <= self.stopping.threshold
            return Verdict.WITHIN_THRESHOLD if is_small else Verdict.INCONCLUSIVE
        return Verdict.BETTER if (low > 0) == higher_is_better else Verdict.WORSE

    def threshold_verdict(self, relative: float, *, higher_is_better: bool) -> Verdict:
        if self.threshold is None:
            return Verdict.ONE_REPEAT
        if abs(relative) <= self.threshold:
            return Verdict.WITHIN_THRESHOLD
        return Verdict.BETTER if (relative > 0) == higher_is_better else Verdict.WORSE

    def further_repeats(self, estimate: Estimate) -> int | None:
        """How many more repeats would give a clear verdict, or None if over `MAX_FURTHER_REPEATS`."""
        further = bisect_left(
            range(MAX_FURTHER_REPEATS + 1),
            True,
            key=lambda further: self.verdict(estimate.after(further)) != Verdict.INCONCLUSIVE,
        )
        return further if further <= MAX_FURTHER_REPEATS else None

    def accuracy_verdict(self, lost: int, gained: int, questions: int) -> Verdict:
        level = ERROR_RATE / self.comparisons
        if mcnemar(lost, gained) <= level:
            return Verdict.BETTER if gained > lost else Verdict.WORSE
        could_not_show_any = mcnemar(questions, 0) > level
        if could_not_show_any or abs(lost - gained) >= _LARGE_SCORE_CHANGE * questions:
            return Verdict.TOO_FEW
        return Verdict.NO_DIFFERENCE


def mcnemar(lost: int, gained: int) -> float:
    """McNemar's two-sided p-value. `lost` questions were right only before, and `gained` only after."""
    from scipy.stats import binomtest  # slow to import, and most runs have no eval

    return float(binomtest(lost, lost + gained).pvalue) if lost + gained else 1.0
