"""Decides whether run B may pass as no worse than run A. What B does not show, it does not pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sweep.analysis.capacity import Capacity, capacities
from sweep.analysis.fairness import dropped_share, drops_more
from sweep.analysis.matching import Match
from sweep.analysis.names import Names
from sweep.analysis.rows import curve_of, distinct, failed, grouped, metric_values, succeeded
from sweep.analysis.statistics import Standard, Verdict
from sweep.columns import EvalRow, PointRow
from sweep.metrics import fault_of, title_of
from sweep.report.formatting import any_thin, percent
from sweep.report.verdicts import AccuracyChange, SpeedChange, Verdicts
from sweep.status import Fault
from sweep.store.failures import failures_among
from sweep.store.results import Results
from sweep.words import counted

MAX_UNPROVEN_SCORE_LOSS = 0.25


@dataclass(frozen=True)
class Objection:
    reason: str
    subject: str = "the whole run"
    arm: str | None = None
    is_regression: bool = False  # otherwise B is not shown to be worse, but neither is it cleared


class Gate:
    def __init__(self, a: Results, b: Results, names: Names, verdicts: Verdicts) -> None:
        self._a, self._b, self._names, self._verdicts = a, b, names, verdicts

    def objections(
        self, points: Sequence[Match[PointRow]], evals: Sequence[Match[EvalRow]]
    ) -> list[Objection]:
        """`points` and `evals` include those that only one of the runs has."""
        a, b, standard = self._a, self._b, self._verdicts.standard
        if (a.points, a.evals) == (b.points, b.evals):
            return []
        found = [
            *self._gaps(points),
            *(self._object(one, "A has this eval, and B does not.") for one in evals if not one.candidate),
            *self._new_failures([*points, *evals]),
            *(self._speed(change, standard) for change in self._verdicts.speed),
            *(self._accuracy(change, standard) for change in self._verdicts.accuracy),
            *self._searches(points),
        ]
        return distinct(found)

    def _object(
        self, match: Match[PointRow | EvalRow], reason: str, *, regression: bool = False
    ) -> Objection:
        return Objection(reason, self._names.point_or_eval(match.rows[0]), match.arm, regression)

    def _gaps(self, points: Sequence[Match[PointRow]]) -> Iterator[Objection]:
        if left := self._b.run.unfinished_points + self._b.run.unfinished_checks:
            yield Objection(f"B is unfinished, with {counted(left, 'row')} still to measure.")
        # Two searches take different steps, so their results are compared instead.
        searched = {(one.arm, curve_of(row)) for one in points for row in one.candidate if row["search"]}
        for one in points:
            if not one.candidate and (one.arm, curve_of(one.baseline[0])) not in searched:
                yield self._object(one, "A has this point, and B does not.")
        for metric, changes in grouped(self._verdicts.speed, lambda change: change.metric).items():
            if not any(change.repeats for change in changes):
                yield Objection(f"No point has a value of {metric} in both runs.")

    def _new_failures(self, matches: Sequence[Match[PointRow | EvalRow]]) -> Iterator[Objection]:
        rows: list[PointRow | EvalRow] = [*self._b.points, *self._b.evals]
        failures = {row["row_id"] for row in failures_among(rows)}
        for one in matches:
            if one.baseline and _failed_share(one.candidate) <= _failed_share(one.baseline):
                continue
            for row in failed(one.candidate):
                if (fault := fault_of(row)) and fault is not Fault.RECIPE:
                    yield self._object(one, f"B has {row['status']}, a fault of the {fault.name.lower()}.")
                elif one.baseline or row["row_id"] in failures:
                    yield self._object(one, f"It failed in B: {row['status']}.", regression=one.two_sided)

    def _speed(self, change: SpeedChange, standard: Standard) -> Objection | None:
        match, verdict = change.match, change.verdict(standard)
        before, after = succeeded(match.baseline), succeeded(match.candidate)
        moved = f"{title_of(change.metric)} changed by {percent(change.relative)}"
        if any_thin(match.rows, change.metric):
            moved += " (on too few requests for that percentile)"
        if before and drops_more(after, before):
            shares = f"{dropped_share(after):.1%} of its requests, and A {dropped_share(before):.1%}"
            return self._object(match, f"B dropped {shares}.", regression=True)
        if verdict == Verdict.WORSE:
            return self._object(match, f"{moved}.", regression=True)
        if change.other_load:
            return self._object(match, f"The loads differ in {', '.join(change.other_load)}.")
        if change.baseline and after and len(metric_values(after, change.metric)) < len(after):
            return self._object(match, f"A has a value of {change.metric}, and B does not.")
        if change.baseline and after and not change.candidate:
            return self._object(match, f"{title_of(change.metric)} is zero in B.")
        # More repeats must never let a loss through that one repeat would have stopped.
        doubts = {Verdict.INCONCLUSIVE: "the repeats vary", Verdict.CLIENT_LIMITED: "the client was too slow"}
        if verdict in doubts and change.by_threshold(standard) == Verdict.WORSE:
            return self._object(match, f"{moved}, which is beyond the threshold, though {doubts[verdict]}.")
        return None

    def _accuracy(self, change: AccuracyChange, standard: Standard) -> Objection | None:
        match, verdict = change.match, change.verdict(standard)
        counts = (
            f"Of {counted(change.questions, 'question')}, B lost {change.lost} and gained {change.gained}"
        )
        if verdict == Verdict.WORSE:
            return self._object(match, f"{counts}.", regression=True)
        if change.lost - change.gained > MAX_UNPROVEN_SCORE_LOSS * change.questions:
            return self._object(match, f"{counts}. That is a large loss, on too few questions to tell.")
        if verdict == Verdict.NOT_MEASURED and succeeded(match.baseline) and succeeded(match.candidate):
            return self._object(match, "The runs have no answer to the same question.")
        return None

    def _searches(self, points: Sequence[Match[PointRow]]) -> Iterator[Objection]:
        limits, threshold = self._b.run.limits, self._verdicts.standard.threshold or 0
        for (arm, _), matches in grouped(points, lambda one: (one.arm, curve_of(one.rows[0]))).items():
            before = [row for one in matches for row in one.baseline]
            after = [row for one in matches for row in one.candidate]
            if not (before and any(row["search"] for row in after)):
                continue
            subject = self._names.series(after)
            if self._a.run.limits not in ({}, limits):
                yield Objection("The runs searched with different limits.", subject, arm)
                continue
            old, new = capacities(before, limits)[0], capacities(after, limits)[0]
            # One user is the smallest step that a search can take, so chance alone can cost that much.
            if _users(old) - _users(new) > max(threshold * _users(old), min(_users(new), 1)):
                fell = f"The highest concurrency within the limits fell from {_users(old)} to {_users(new)}"
                cause = f", because {new.undecided.check.reason}" if new.undecided else ""
                yield Objection(f"{fell}{cause}.", subject, arm, is_regression=not cause)


def _failed_share(rows: Sequence[PointRow | EvalRow]) -> float:
    return len(failed(rows)) / max(len(rows), 1)


def _users(capacity: Capacity) -> int:
    return (capacity.highest[0]["concurrency"] or 0) if capacity.highest else 0
