"""Asks the gate about pairs of boots, and turns its clearest finding into a number to follow."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

from sweep.analysis.gate import Finding, Kind
from sweep.analysis.limits import failures_among
from sweep.analysis.statistics import SINGLE_RUN_THRESHOLD
from sweep.analysis.verdicts import Comparison, Criteria, Side, compare_sides, dropped_share, is_graded
from sweep.columns import AnswerRow, EvalRow
from sweep.columns.evals import quality_of
from sweep.columns.meaning import higher_is_better, metric_of
from sweep.core.errors import Fault, Status

Row = Any  # a point or an eval, with every column
Pair = tuple[Row, Row]  # the same point or eval, on an older revision and on a newer one
Answers = Callable[[EvalRow], Sequence[AnswerRow]]
Compare = Callable[[Row], Comparison]  # compares a row with the good end's first of the same point or eval

# Answers go first, because they say more than the failure of the same eval does.
_CLEAREST_FIRST = (Kind.DIVERGES, Kind.LESS_ACCURATE, Kind.FAILS, Kind.DROPS_REQUESTS, Kind.SLOWER)


@dataclass(frozen=True)
class Symptom:
    """The way in which one point or eval is worse at the bad end."""

    kind: Kind
    cell_id: str
    metric: str | None = None
    at_boot: bool = False  # the bad end does not boot, so a revision that does not is bad, not unknown
    against_good: Compare | None = field(default=None, compare=False)  # drift is no figure of one row alone

    def value(self, row: Row) -> float | None:
        """The row's figure, or 1 for a failure. None if the row says nothing about this symptom."""
        if self.kind is Kind.FAILS:
            if row["status"] == Status.OK:
                return 0
            return 1 if is_servers_failure(row) and (self.at_boot or row["started_at"]) else None
        if not (is_graded(row) if "eval" in row else row["valid"]):
            return None
        if self.kind is Kind.DROPS_REQUESTS:
            return dropped_share([row])
        if self.kind is Kind.DIVERGES:
            assert self.against_good
            return next((one.drift.size for one in self.against_good(row).verdicts.drift if one.drift), None)
        value = metric_of(row, str(self.metric))
        return None if self.kind is Kind.SLOWER and not value else value

    def badness(self, row: Row) -> float | None:
        """The value on a scale that rises for the worse, and on which losses add up."""
        if (value := self.value(row)) is None:
            return None
        if self.kind is Kind.SLOWER:
            return -math.log(value) if higher_is_better(str(self.metric)) else math.log(value)
        return -quality_of(row) if self.kind is Kind.LESS_ACCURATE else value

    def readings(self, pairs: Sequence[Pair]) -> list[tuple[float, float]]:
        """The badness of both sides, in each of its own pairs that has it."""
        own = (map(self.badness, pair) for pair in pairs if pair[0]["cell_id"] == self.cell_id)
        return [(before, after) for before, after in own if before is not None and after is not None]

    def losses(self, pairs: Sequence[Pair]) -> list[float]:
        return [after - before for before, after in self.readings(pairs)]


def is_servers_failure(row: Row) -> bool:
    """A revision that was refused, or could not be fetched, never had the chance to fail."""
    return Status(row["status"]).fault is Fault.RECIPE and bool(row["boot_id"])


def compare_pairs(pairs: Sequence[Pair], criteria: Criteria, answers: Answers) -> Comparison:
    """`pairs` are oldest first, and there is at least one. An eval is judged by its newest."""

    def side(rows: Sequence[Row]) -> Side:
        points, evals = [r for r in rows if "eval" not in r], [r for r in reversed(rows) if "eval" in r]
        failures = {row["row_id"] for row in failures_among(rows)}
        return Side(rows[0]["arm"], [rows[0]["arm"]], points, evals, answers, failures, limits={})

    before, after = zip(*pairs, strict=True)
    return compare_sides(side(before), side(after), criteria, paired=True)


def followed_as(finding: Finding) -> Kind:
    """A score is followed in the same way whether replies became wrong or ran out of tokens."""
    return Kind.LESS_ACCURATE if finding.kind is Kind.CUT_OFF else finding.kind


def symptom_of(finding: Finding, against_good: Compare) -> Symptom | None:
    kind = followed_as(finding)
    if kind not in _CLEAREST_FIRST or not finding.match:
        return None
    rows = finding.match.candidate
    at_boot = kind is Kind.FAILS and any(is_servers_failure(r) and not r["started_at"] for r in rows)
    return Symptom(kind, rows[0]["cell_id"], finding.metric, at_boot, against_good)


def clearest(findings: Sequence[Finding], pairs: Sequence[Pair], against_good: Compare) -> Finding | None:
    """The regression that is easiest to tell from noise in a single boot, of those that keep coming back."""
    ranked = []
    for finding in findings:
        if not (symptom := symptom_of(finding, against_good)) or len(losses := symptom.losses(pairs)) < 2:
            continue
        loss = fmean(losses)
        if symptom.kind is Kind.FAILS and loss <= 0.5:
            continue
        if symptom.kind is Kind.SLOWER and len(losses) == 2 and loss < SINGLE_RUN_THRESHOLD:
            continue  # two pairs agree by chance too often
        if loss > 0:
            ranked.append(((_CLEAREST_FIRST.index(symptom.kind), stdev(losses) - loss), finding))
    return min(ranked, key=lambda entry: entry[0])[1] if ranked else None
