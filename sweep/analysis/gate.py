"""Whether a candidate may pass as no worse than its baseline. What it does not show, it does not pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

from sweep.analysis.limits import Capacity, looks_within
from sweep.analysis.rows import curve_of, distinct, failed, grouped, metric_values, run_of, searched_level
from sweep.analysis.settings import work_differences
from sweep.analysis.statistics import Verdict
from sweep.analysis.validity import valid_rows
from sweep.analysis.verdicts import (
    AccuracyChange,
    Comparison,
    DriftChange,
    FrontierChange,
    Match,
    SpeedChange,
    dropped_share,
    drops_more,
    is_graded,
)
from sweep.columns import EvalRow, PointRow
from sweep.columns.meaning import title_of
from sweep.core.errors import Fault, Status
from sweep.core.words import counted

MAX_UNPROVEN_SCORE_LOSS = 0.25

AnyMatch = Match[PointRow | EvalRow]


class Kind(StrEnum):
    # The candidate is worse.
    SLOWER = auto()
    DRIFT = auto()  # slower, little by little over a series of runs
    DROPS_REQUESTS = auto()
    LESS_ACCURATE = auto()
    CUT_OFF = auto()  # its score fell because more replies ran out of tokens
    DIVERGES = auto()  # its log-probabilities are not the baseline's
    LOWER_CAPACITY = auto()
    FAILS = auto()
    # It is not shown to be worse, but neither is it cleared.
    UNPROVEN_LOSS = auto()
    FAILS_WITHOUT_BASELINE = auto()
    INVALID = auto()  # the client or the infrastructure failed, or spoiled the figures
    INVALID_BASELINE = auto()
    OTHER_WORK = auto()
    MISSING = auto()
    UNFINISHED = auto()
    DAMAGED = auto()


_REGRESSIONS = {
    Kind.SLOWER,
    Kind.DRIFT,
    Kind.DROPS_REQUESTS,
    Kind.LESS_ACCURATE,
    Kind.CUT_OFF,
    Kind.DIVERGES,
    Kind.LOWER_CAPACITY,
    Kind.FAILS,
}


@dataclass(frozen=True)
class Finding:
    """One reason not to pass."""

    kind: Kind
    reason: str  # a sentence
    match: AnyMatch | None = None  # the rows that show it, unless it is about a whole run or frontier
    metric: str | None = None
    change: float | None = None  # relative for speed and capacity, and otherwise a difference
    whole_curve: bool = False  # it is about a search, and `match` holds all the steps
    frontier: str | None = None

    @property
    def is_regression(self) -> bool:
        return self.kind in _REGRESSIONS


def findings_of(comparison: Comparison) -> list[Finding]:
    """The candidate passes if there are none. Regressions come first."""
    return sorted(_Gate(comparison).findings(), key=lambda finding: not finding.is_regression)


class _Gate:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._a, self._b = comparison, comparison.baseline, comparison.candidate
        self._verdicts, self._standard = comparison.verdicts, comparison.verdicts.standard
        self._searches = _searches(comparison.points)

    def findings(self) -> Iterator[Finding]:
        comparison, a, b = self._comparison, self._a, self._b
        matches: list[AnyMatch] = [*comparison.points, *comparison.evals]
        for one in matches:
            yield from self._invalid(one)
        if not comparison.paired and (b.points or b.evals) and (a.points, a.evals) == (b.points, b.evals):
            return  # a run is as good as itself
        yield from self._coverage()
        for one in matches:
            yield from self._failures(one)
        for changes in grouped(self._verdicts.speed, lambda change: id(change.match)).values():
            yield from self._other_work(changes)
        for one in comparison.points:
            yield from self._drops(one, valid_rows(one.baseline), valid_rows(one.candidate))
        for speed in self._verdicts.speed:
            yield from self._speed(speed)
        for accuracy in self._verdicts.accuracy:
            yield from self._accuracy(accuracy)
        for drift in self._verdicts.drift:
            yield from self._drift(drift)
        for search in self._searches.values():
            yield from self._capacity(search)
        for frontier in comparison.frontiers or ():
            yield from self._frontier(frontier)

    def _names(self, match: AnyMatch) -> tuple[str, str]:
        """What the baseline and the candidate of these rows are called."""
        if self._a is self._b:
            return self._a.arms[0], match.arm
        return (match.baseline and run_of(match.baseline[0])) or self._a.name, self._b.name

    def _was_searched(self, match: AnyMatch) -> bool:
        """Two searches take different steps, so their results are compared instead."""
        row = match.rows[0]
        return "eval" not in row and (match.arm, curve_of(row)) in self._searches

    def _invalid(self, match: AnyMatch) -> Iterator[Finding]:
        a, b = self._names(match)
        unusable = [row for row in match.candidate if row["row_id"] in self._b.failures and _is_unusable(row)]
        for cause in distinct(map(_unusable_reason, unusable)):
            yield Finding(Kind.INVALID, f"{b} has {cause}", match)
        is_needed = match.candidate or self._was_searched(match) or self._comparison.frontiers is not None
        if is_needed and not unusable and match.baseline and all(map(_is_unusable, match.baseline)):
            row = match.baseline[0]
            if row["row_id"] in self._a.failures:
                reason = f"There is nothing to judge it by, because {a} has {_unusable_reason(row)}"
                yield Finding(Kind.INVALID_BASELINE, reason, match)

    def _coverage(self) -> Iterator[Finding]:
        comparison, b = self._comparison, self._b
        if b.unfinished:
            left = counted(b.unfinished, "row")
            yield Finding(Kind.UNFINISHED, f"{b.name} is unfinished, with {left} still to measure.")
        elif not (b.points or b.evals):
            yield Finding(Kind.UNFINISHED, f"{b.name} measured nothing.")
        same_grid = comparison.frontiers is None
        lacking: list[AnyMatch] = [
            one
            for one in comparison.points
            if same_grid and not one.candidate and not self._was_searched(one)
        ]
        ran_elsewhere = set() if same_grid else {row["eval"] for row in b.evals}
        lacking += [e for e in comparison.evals if not e.candidate and e.rows[0]["eval"] not in ran_elsewhere]
        for one in lacking:
            noun = "eval" if "eval" in one.rows[0] else "point"
            has, lacks = self._names(one)
            yield Finding(Kind.MISSING, f"{has} has this {noun}, and {lacks} does not.", one)
        for metric, changes in grouped(self._verdicts.speed, lambda change: change.metric).items():
            valid = (
                one for one in changes if valid_rows(one.match.baseline) and valid_rows(one.match.candidate)
            )
            if (repeats := [change.repeats for change in valid]) and not any(repeats):
                yield Finding(Kind.MISSING, f"No point has a value of {metric} on both sides.", metric=metric)
        if self._verdicts.speed and not any(valid_rows(one.candidate) for one in comparison.points):
            yield Finding(Kind.MISSING, f"{b.name} has no valid point.")

    def _failures(self, match: AnyMatch) -> Iterator[Finding]:
        """A server that fails as often as the baseline's did is no worse."""
        before, after = _server_failures(match.baseline), _server_failures(match.candidate)
        failed_as_often = before and len(after) * len(match.baseline) <= len(before) * len(match.candidate)
        if not after or (failed_as_often and not _lost_its_score(match)):
            lacking = [row for row in match.rows if row["status"] == Status.UNSUPPORTED]
            if lacking and match.two_sided:
                yield Finding(Kind.MISSING, f"There is no score to compare. {lacking[-1]['error']}", match)
            return
        has_baseline = not all(map(_is_unusable, match.baseline))
        kind = Kind.FAILS if has_baseline else Kind.FAILS_WITHOUT_BASELINE
        counting = (row for row in after if has_baseline or row["row_id"] in self._b.failures)
        for status in distinct(row["status"] for row in counting):
            yield Finding(kind, f"It failed in {self._names(match)[1]}: {status}.", match)

    def _other_work(self, changes: Sequence[SpeedChange]) -> Iterator[Finding]:
        if names := distinct(name for change in changes for name in change.other_work):
            yield Finding(Kind.OTHER_WORK, f"The loads differ in {', '.join(names)}.", changes[0].match)

    def _drops(
        self, match: AnyMatch, before: Sequence[PointRow | EvalRow], after: Sequence[PointRow | EvalRow]
    ) -> Iterator[Finding]:
        if before and drops_more(after, before) and not work_differences(before, after):
            (a, b), old, new = self._names(match), dropped_share(before), dropped_share(after)
            reason = f"{b} dropped {new:.1%} of its requests, and {a} {old:.1%}."
            yield Finding(Kind.DROPS_REQUESTS, reason, match, change=new - old)

    def _speed(self, change: SpeedChange) -> Iterator[Finding]:
        match, metric, verdict = change.match, change.metric, change.verdict(self._standard)
        (a, b), before, after = self._names(match), valid_rows(match.baseline), valid_rows(match.candidate)
        if not (change.baseline and after) or change.other_work or drops_more(after, before):
            return
        if len(metric_values(after, metric)) < len(after):
            yield Finding(Kind.MISSING, f"{a} has a value of {metric}, and {b} does not.", match, metric)
            return
        if not change.candidate:
            yield Finding(Kind.MISSING, f"{title_of(metric)} is zero in {b}.", match, metric)
            return
        moved = f"{title_of(metric)} changed by {change.relative or 0:+.1%} from {a}"
        if any(metric in (row["thin_percentiles"] or ()) for row in (*before, *after)):
            moved += " (on too few requests for that percentile)"
        if verdict == Verdict.WORSE:
            yield Finding(Kind.SLOWER, f"{moved}.", match, metric, change.relative)
        # No doubt may let through a loss that a single clean repeat would have stopped.
        elif verdict in _DOUBTS and change.by_threshold(self._standard) == Verdict.WORSE:
            reason = f"{moved}, which is beyond the threshold, though {_DOUBTS[verdict]}."
            yield Finding(Kind.UNPROVEN_LOSS, reason, match, metric, change.relative)

    def _accuracy(self, change: AccuracyChange) -> Iterator[Finding]:
        match, verdict = change.match, change.verdict(self._standard)
        before, after = (list(filter(is_graded, side)) for side in (match.baseline, match.candidate))
        if not (before and after) or match.same_server:
            return
        yield from self._drops(match, before, after)
        if not change.questions:
            yield Finding(Kind.MISSING, "The two sides have no answer to the same question.", match, "score")
            return
        (a, b), gain = self._names(match), change.gain
        questions = counted(change.questions, "question")
        counts = f"Of {questions}, {b} lost {change.lost} and gained {change.gained} against {a}."
        if change.cut_off:
            counts += f" It ran out of tokens on {change.cut_off} more that {a} got right."
        if change.recovered:
            counts += f" It got {change.recovered} more right on which {a} ran out of tokens."
        if verdict == Verdict.WORSE:
            yield Finding(Kind.LESS_ACCURATE, counts, match, "score", gain)
        elif verdict == Verdict.CUT_OFF:
            yield Finding(Kind.CUT_OFF, counts, match, "score", gain)
        elif change.unfinished == change.questions:
            reason = "On every question, one side or the other ran out of tokens before it answered."
            yield Finding(Kind.MISSING, reason, match, "score")
        elif -gain > MAX_UNPROVEN_SCORE_LOSS:
            reason = f"{counts} That is a large loss, on too few questions to tell."
            yield Finding(Kind.UNPROVEN_LOSS, reason, match, "score", gain)

    def _drift(self, change: DriftChange) -> Iterator[Finding]:
        match, drift = change.match, change.drift
        if match.same_server or not any(map(is_graded, match.candidate)):
            return
        a, b = self._names(match)
        if not drift:
            # An unusable baseline has its own finding. One that failed by its own fault clears nobody either.
            if not all(map(_is_unusable, match.baseline)):
                reason = f"{a} has no sound log-probabilities for the same text as {b}."
                yield Finding(Kind.MISSING, reason, match)
            return
        yield from self._drops(match, match.baseline, match.candidate)
        if paths := drift.paths_beyond_limit:
            worst = drift.whole.paths[paths[0]]
            reason = (
                f"{b} drifted from {a} by {worst.mean:.2g} nats ({paths[0]}), where the limit is "
                f"{drift.limit:.2g}, and {worst.top_changes:.1%} of its top tokens changed."
            )
            if not drift.tokenized_alike:
                reason += " The two split the text into different tokens."
            yield Finding(Kind.DIVERGES, reason, match, "divergence", worst.mean)

    def _capacity(self, search: Match[PointRow]) -> Iterator[Finding]:
        limits, threshold = self._b.limits, self._standard.threshold or 0
        if not search.baseline:
            return
        if self._a.limits not in ({}, limits):
            yield Finding(Kind.OTHER_WORK, "The searches had different limits.", search, whole_curve=True)
            return
        old, new = (Capacity(list(rows), limits) for rows in (search.baseline, search.candidate))
        # A baseline that had too few requests to prove its answer must not clear any candidate.
        before, after = map(_apparent_capacity if old.undecided else highest_level, (old, new))
        key, _ = searched_level(search.candidate[0])
        # One user is the smallest step that a search can take, so chance alone can cost that much.
        if before - after > max(threshold * before, min(after, 1) if key == "concurrency" else 0):
            reason = f"The highest {key} within the limits fell from {before:g} to {after:g}"
            kind = Kind.UNPROVEN_LOSS if new.undecided else Kind.LOWER_CAPACITY
            if new.undecided:
                reason += f", because {new.undecided.check.reason}"
            yield Finding(kind, f"{reason}.", search, key, after / before - 1, whole_curve=True)

    def _frontier(self, pair: FrontierChange) -> Iterator[Finding]:
        changes, title = pair.changes, pair.title
        if not changes:
            yield Finding(Kind.MISSING, "The frontiers have no interactivity in common.", frontier=title)
        elif pair.other_work:
            yield Finding(
                Kind.OTHER_WORK, f"The loads differ in {', '.join(pair.other_work)}.", frontier=title
            )
        elif (worst := min(changes.values())) < -(self._standard.threshold or 0):
            level = min(changes, key=changes.__getitem__)
            reason = f"At {level:,.4g} tok/s/user, {title_of(pair.metric)} changed by {worst:+.1%}."
            yield Finding(Kind.SLOWER, reason, None, pair.metric, worst, frontier=title)


_DOUBTS = {
    Verdict.INCONCLUSIVE: "the repeats vary",
    Verdict.NOT_COMPARABLE: "the baseline dropped more requests",
    Verdict.NOT_MEASURED: "no repeat has both sides",
    Verdict.INVALID: "no repeat has both sides",
}


def _apparent_capacity(capacity: Capacity) -> float:
    within = (row for row in capacity.tried if row["valid"] and looks_within(row, capacity.limits))
    return max((searched_level(row)[1] for row in within), default=0)


def highest_level(capacity: Capacity) -> float:
    return searched_level(capacity.highest[0])[1] if capacity.highest else 0


def _searches(points: Sequence[Match[PointRow]]) -> dict[object, Match[PointRow]]:
    """All the steps of each curve that the candidate searched, by its arm and curve."""
    searches: dict[object, Match[PointRow]] = {}
    for (arm, curve), steps in grouped(points, lambda one: (one.arm, curve_of(one.rows[0]))).items():
        before = [row for one in steps for row in one.baseline]
        after = [row for one in steps for row in one.candidate]
        if any(row["search"] for row in after):
            searches[arm, curve] = Match(arm, before, after)
    return searches


def _server_failures(rows: Sequence[PointRow | EvalRow]) -> list[PointRow | EvalRow]:
    return [row for row in failed(rows) if Status(row["status"]).fault is Fault.RECIPE]


def _lost_its_score(match: AnyMatch) -> bool:
    """An eval that fails with no score at all is worse than one that fell short of its floor."""
    had, has = (
        any("eval" in row and is_graded(row) for row in side) for side in (match.baseline, match.candidate)
    )
    return had and not has


def _is_unusable(row: PointRow | EvalRow) -> bool:
    """Whether a row has neither figures that count nor a failure that is the server's own."""
    if row["status"] == Status.OK:
        return "eval" not in row and not row["valid"]
    return Status(row["status"]).fault is not Fault.RECIPE


def _unusable_reason(row: PointRow | EvalRow) -> str:
    """Ends a sentence that begins "B has"."""
    if row["status"] == Status.OK:
        return f"an invalid row. {row.get('invalid_reason')}"
    fault = Status(row["status"]).fault
    return f"{row['status']}, a fault of the {fault.name.lower()}." if fault else f"been {row['status']}."
