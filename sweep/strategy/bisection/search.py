"""Reads a bisection's rows: how far it has come, and which boots it wants next.

It goes in rounds, and a round's number is the `repeat` of its rows. A round is either one boot, which probes
a position, or a pair of boots on the same GPUs, which is part of an A/B.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from math import hypot, inf, log2, sqrt
from statistics import fmean, median, stdev
from typing import NamedTuple

from sweep.analysis.gate import Finding, Kind, findings_of
from sweep.analysis.rows import gpus_of, grouped
from sweep.analysis.symptoms import (
    Answers,
    Pair,
    Row,
    Symptom,
    clearest,
    compare_pairs,
    followed_as,
    is_servers_failure,
    symptom_of,
)
from sweep.analysis.verdicts import Comparison, Criteria
from sweep.columns.bisection import Answer
from sweep.core.errors import Fault, Status
from sweep.strategy.bisection.posterior import Posterior, Reading

SURVEY = 0  # the round that measures the whole grid at both ends
_MAX_SUSPECTS = 4
_PAIRS_TO_CLEAR = 3
_WORTH_AN_AB = 0.8  # the chance that the step is between two neighbours
_BRACKET_CHANCE = 0.95
_SMALL_REST, _LARGE_REST = 0.15, 0.35  # of the whole loss; between them, it depends on the noise
_MAX_BARREN_ROUNDS = 6
_MAX_SEARCHES = 2  # it ends at the latest after as many rounds as these could take

Round = tuple[int, ...]  # the positions to boot


class Boot(NamedTuple):
    position: int
    round: int


class State(Enum):
    OPEN = auto()
    WORSE = auto()
    CLEARED = auto()
    IN_DOUBT = auto()


@dataclass(frozen=True)
class Test:
    """A paired A/B, as far as it has come."""

    before: int
    after: int
    state: State
    pairs: Sequence[Pair] = ()
    finding: Finding | None = None
    wanted: int = 0  # the further pairs that could start now

    @property
    def rounds(self) -> list[Round]:
        return [(self.before, self.after)] * self.wanted


@dataclass(frozen=True)
class Progress:
    ends: Test
    steps: Sequence[Test] = ()  # the A/B that ended each search
    unsettled: Sequence[int] = ()  # the positions of a search that ended without a step
    wanted: Sequence[Round] = ()
    is_over: bool = True
    is_explained: bool = False

    @property
    def confirmed(self) -> list[Test]:
        return sorted((step for step in self.steps if step.state is State.WORSE), key=lambda s: s.before)

    @property
    def candidates(self) -> list[int]:
        spans = (range(step.before + 1, step.after + 1) for step in self.confirmed)
        return sorted(set(self.unsettled).union(*spans))

    @property
    def first_bad(self) -> int | None:
        if not (self.is_over and self.confirmed):
            return None
        first = self.confirmed[0].after
        return first if first == self.candidates[0] else None

    @property
    def answer(self) -> Answer:
        if not self.is_over:
            return Answer.UNFINISHED
        if self.ends.state is not State.WORSE:
            return Answer.NO_DIFFERENCE if self.ends.state is State.CLEARED else Answer.NO_VERDICT
        if not self.confirmed or (self.unsettled and len(self.steps) == 1):
            return Answer.UNCONFIRMED
        if len(self.confirmed) > 1 or self.unsettled:
            return Answer.SEVERAL_STEPS
        return Answer.BRACKETED if self.first_bad is None else Answer.FOUND


@dataclass(frozen=True)
class Search:
    """`boots` holds every boot that was begun, with its rows so far by their `cell_id`."""

    last: int  # the bad end's position
    cells: Sequence[str]  # every point and eval of the grid
    boots: Mapping[Boot, Mapping[str, Row]]
    placed: Collection[Boot]  # by this run; what an earlier run left half done is not finished
    criteria: Criteria
    max_pairs: int
    answers: Answers
    comparisons: dict[object, Comparison] = field(default_factory=dict)  # kept from one search to the next

    def cells_of(self, boot: Boot) -> Sequence[str]:
        """What a boot is to measure, beside what it has measured."""
        if boot.round == SURVEY:
            return self.cells
        if boot in self.boots and boot not in self.placed:
            return ()
        return [self.symptom.cell_id] if self.symptom else self._suspects

    @cached_property
    def running(self) -> set[int]:
        """The rounds that are under way."""
        return {boot.round for boot, rows in self.boots.items() if set(self.cells_of(boot)) - rows.keys()}

    @cached_property
    def symptom(self) -> Symptom | None:
        ends = self._ends
        is_worse = ends.state is State.WORSE
        return symptom_of(ends.finding, self._against_good) if ends.finding and is_worse else None

    @cached_property
    def skipped(self) -> set[int]:
        """The positions that cannot be measured. One whose row was only spoiled gets a second boot."""
        measured, skipped = {boot.position for boot in self._badness}, set()
        silent = [(boot, row) for boot, row in self._symptom_rows.items() if boot.position not in measured]
        for position, tries in grouped(silent, lambda item: item[0].position).items():
            status = Status(tries[0][1]["status"])
            if len(tries) > 1 or status.fault is Fault.RECIPE or status is Status.SETUP_FAILED:
                skipped.add(position)
        return skipped

    def progress(self, room: int) -> Progress:
        """`room` is how many more rounds could run now."""
        progress = self._progress(room)
        if len(self._rounds) >= _MAX_SEARCHES * (_max_probes(self.last) + 2 * self.max_pairs):
            return replace(progress, wanted=(), is_over=not self.running)
        if self._measures_nothing:  # it stops unfinished, and can be resumed
            room = 0
        return replace(progress, wanted=progress.wanted[:room], is_over=progress.is_over and not self.running)

    def _progress(self, room: int) -> Progress:
        """Finds a step. While some of the loss is left over, it looks for more on both sides of that."""
        ends = self._ends
        if ends.state is not State.WORSE:
            return Progress(ends, wanted=ends.rounds, is_over=ends.state is not State.OPEN)
        spans, steps = [(0, self.last)], list[Test]()
        while spans:
            good, bad = spans.pop()
            if self._explains(steps) and not self._has_shown_a_loss(good, bad):
                continue
            whole = self._test(good, bad)
            inside = range(good + 1, bad + 1)
            if whole.state is State.OPEN:
                return Progress(ends, steps, wanted=whole.rounds, is_over=False)
            if whole.state is not State.WORSE:
                continue
            step = self._find_step(whole, room)
            if not isinstance(step, Test):
                return Progress(ends, steps, inside, wanted=step, is_over=False)
            steps.append(step)
            is_narrow = self.skipped.issuperset(range(step.before + 1, step.after))
            if step.state is not State.WORSE or not (is_narrow or self._explains(steps)):
                return Progress(ends, steps, inside)  # which is what a slow drift comes to
            spans += [(a, b) for a, b in ((good, step.before), (step.after, bad)) if a < b]
        return Progress(ends, steps, is_explained=self._explains(steps))

    def _find_step(self, whole: Test, room: int) -> Test | list[Round]:
        """The A/B that ends the search between two positions, or else the rounds that it wants next."""
        probes = {
            number: positions[0]
            for number, positions in self._rounds.items()
            if len(positions) == 1 and whole.before < positions[0] < whole.after
        }
        budget = _max_probes(whole.after - whole.before)
        left = budget - len(probes)
        # Once no probe is left, the A/B is the last: its own rows must not move it elsewhere.
        posterior = self._posterior(whole, last_round=inf if left > 0 else list(probes)[budget - 1])
        before, after = posterior.likeliest()
        if posterior.chance(before, after) < _WORTH_AN_AB:
            running = [position for number, position in probes.items() if number in self.running]
            if running or left > 0:
                return [(position,) for position in posterior.next_probes(min(room, left), running)]
            before, after = posterior.bracket(_BRACKET_CHANCE)
        test = self._test(before, after)
        return test.rounds if test.state is State.OPEN else test

    def _posterior(self, whole: Test, last_round: float) -> Posterior:
        assert self.symptom
        good, bad = map(fmean, zip(*self.symptom.readings(whole.pairs), strict=True))
        readings = [
            Reading(boot.position, (badness - good) / (bad - good), gpus_of(self._symptom_rows[boot]))
            for boot, badness in self._badness.items()
            if whole.before <= boot.position <= whole.after and boot.round <= last_round
        ]
        return Posterior(whole.before, whole.after, readings, self.skipped)

    def _has_shown_a_loss(self, good: int, bad: int) -> bool:
        """Whether any A/B between these did. Later rows may have turned the search to another step first."""
        pairs = {positions for positions in self._rounds.values() if len(positions) == 2}
        return any(self._test(a, b).state is State.WORSE for a, b in pairs if good <= a and b <= bad)

    def _explains(self, steps: Sequence[Test]) -> bool:
        """Whether these steps add up to the loss between the ends, as nearly as noise lets that be known."""
        assert self.symptom
        if not steps:
            return False
        whole, *parts = (self.symptom.losses(test.pairs) for test in (self._ends, *steps))
        error = hypot(*(stdev(losses) / sqrt(len(losses)) for losses in (whole, *parts)))
        rest = fmean(whole) - sum(map(fmean, parts))
        by_chance = min(2 * error, _LARGE_REST * fmean(whole))
        harmless = self.criteria.max_drift if self.symptom.kind is Kind.DIVERGES else self.criteria.margin
        return rest <= max(_SMALL_REST * fmean(whole), by_chance, harmless)

    @cached_property
    def _ends(self) -> Test:
        if not self._is_surveyed:
            return Test(0, self.last, State.OPEN)
        survey = self._survey
        if not any(map(_can_be_compared, survey)):
            finding = next(iter(findings_of(self._compare(survey))), None)
            return Test(0, self.last, State.IN_DOUBT, survey, finding)
        # Points that were chosen for looking worse in the survey would be proved worse too easily by it.
        first = SURVEY if len(self._suspects) == len(self.cells) else SURVEY + 1
        return self._judge(0, self.last, self._suspects, first)

    @cached_property
    def _is_surveyed(self) -> bool:
        ends = (self.boots.get(Boot(position, SURVEY), {}) for position in (0, self.last))
        return all(rows.keys() >= set(self.cells) for rows in ends)

    @cached_property
    def _survey(self) -> list[Pair]:
        good, bad = self.boots[Boot(0, SURVEY)], self.boots[Boot(self.last, SURVEY)]
        return [(good[cell], bad[cell]) for cell in self.cells]

    @cached_property
    def _suspects(self) -> list[str]:
        """The few points and evals that looked worst at the bad end."""
        if not self._is_surveyed:
            return []
        comparison = self._compare(self._survey)
        losses = {pair[0]["cell_id"]: 0.0 for pair in self._survey if _can_be_compared(pair)}
        for finding in findings_of(comparison):
            if finding.match and (cell := finding.match.rows[0]["cell_id"]) in losses:
                is_spoiled = finding.kind in (Kind.INVALID, Kind.INVALID_BASELINE)
                losses[cell] = max(losses[cell], self.criteria.margin if is_spoiled else inf)
        for cell, loss in _speed_losses(comparison, self._survey):
            losses[cell] = max(losses[cell], loss)
        worst = sorted(losses, key=lambda cell: -losses[cell])[:_MAX_SUSPECTS]
        return [cell for cell in worst if losses[cell] and losses[cell] >= self.criteria.margin] or worst[:1]

    def _test(self, before: int, after: int) -> Test:
        assert self.symptom
        if (before, after) == (0, self.last):
            return self._ends
        return self._judge(before, after, [self.symptom.cell_id], SURVEY + 1, self.symptom)

    def _judge(
        self, before: int, after: int, cells: Sequence[str], first: int, symptom: Symptom | None = None
    ) -> Test:
        """Asks the gate after each pair from round `first` on. With a `symptom`, only that one counts."""
        rounds = [n for n, positions in self._rounds.items() if positions == (before, after) and n >= first]
        pairs: list[Pair] = []
        for count, number in enumerate(rounds, 1):
            boots = Boot(before, number), Boot(after, number)
            if any(boot in self.placed and set(cells) - self.boots[boot].keys() for boot in boots):
                return Test(before, after, State.OPEN, pairs, wanted=max(2 - len(rounds), 0))
            old, new = (self.boots[boot] for boot in boots)
            whole = ((old[cell], new[cell]) for cell in cells if cell in old and cell in new)
            pairs += [pair for pair in whole if gpus_of(pair[0]) == gpus_of(pair[1])]
            state, finding = self._verdict(pairs, count, symptom)
            if state is not State.OPEN:
                return Test(before, after, state, pairs, finding)
        return Test(before, after, State.OPEN, pairs, wanted=max(2 - len(rounds), 1))

    def _verdict(
        self, pairs: Sequence[Pair], rounds: int, symptom: Symptom | None
    ) -> tuple[State, Finding | None]:
        in_doubt = State.IN_DOUBT if rounds >= self.max_pairs else State.OPEN
        if not pairs:
            return in_doubt, None
        comparison = self._compare(pairs)
        findings = findings_of(comparison)
        own = [
            f for f in findings if not symptom or (followed_as(f), f.metric) == (symptom.kind, symptom.metric)
        ]
        if finding := clearest(own, pairs, self._against_good):
            return State.WORSE, finding
        sound = grouped(filter(_is_sound, pairs), lambda pair: pair[0]["cell_id"])
        if max(map(len, sound.values()), default=0) < _PAIRS_TO_CLEAR:
            return State.IN_DOUBT if rounds >= 2 * _PAIRS_TO_CLEAR else in_doubt, next(iter(findings), None)
        if any(loss > self.criteria.margin for _, loss in _speed_losses(comparison, pairs)):
            return in_doubt, next(iter(findings), None)
        doubts = [one for one in findings if one.is_regression or one.kind is Kind.UNPROVEN_LOSS]
        return (State.IN_DOUBT, doubts[0]) if doubts else (State.CLEARED, None)

    def _against_good(self, row: Row) -> Comparison:
        return self._compare([(self.boots[Boot(0, SURVEY)][row["cell_id"]], row)])

    def _compare(self, pairs: Sequence[Pair]) -> Comparison:
        if (key := tuple(row["row_id"] for pair in pairs for row in pair)) not in self.comparisons:
            self.comparisons[key] = compare_pairs(pairs, self.criteria, self.answers)
        return self.comparisons[key]

    @cached_property
    def _rounds(self) -> dict[int, Round]:
        in_order = sorted(self.boots, key=lambda boot: (boot.round, boot.position))
        rounds = grouped(in_order, lambda boot: boot.round)
        return {number: tuple(boot.position for boot in boots) for number, boots in rounds.items()}

    @cached_property
    def _symptom_rows(self) -> dict[Boot, Row]:
        cell = self.symptom and self.symptom.cell_id
        return {boot: rows[cell] for boot, rows in self.boots.items() if cell and cell in rows}

    @cached_property
    def _badness(self) -> dict[Boot, float]:
        if not self.symptom:
            return {}
        every = {boot: self.symptom.badness(row) for boot, row in self._symptom_rows.items()}
        return {boot: badness for boot, badness in every.items() if badness is not None}

    @cached_property
    def _measures_nothing(self) -> bool:
        """Whether this run's last rounds all came to nothing, by no fault of their servers."""
        over = sorted({boot.round for boot in self.placed} - self.running)[-_MAX_BARREN_ROUNDS:]
        rows = (row for boot in self.placed if boot.round in over for row in self.boots[boot].values())
        return len(over) == _MAX_BARREN_ROUNDS and not any(map(_is_the_servers_own, rows))


def _max_probes(span: int) -> int:
    return round(5 * log2(span)) + 6


def _speed_losses(comparison: Comparison, pairs: Sequence[Pair]) -> list[tuple[str, float]]:
    """The loss of each metric of each point, with its `cell_id`. One wild pair does not hide it."""
    symptoms = (Symptom(Kind.SLOWER, c.match.rows[0]["cell_id"], c.metric) for c in comparison.verdicts.speed)
    measured = ((symptom.cell_id, symptom.losses(pairs)) for symptom in symptoms)
    return [(cell, max(fmean(losses), median(losses))) for cell, losses in measured if losses]


def _can_be_compared(pair: Pair) -> bool:
    """Whether another pair could show a regression, or rule one out."""
    good, bad = pair
    return good["status"] in (Status.OK, Status.CHECK_FAILED) and (
        bad["status"] == Status.OK or is_servers_failure(bad)
    )


def _is_sound(pair: Pair) -> bool:
    return _can_be_compared(pair) and all(map(_is_the_servers_own, pair))


def _is_the_servers_own(row: Row) -> bool:
    if row["status"] == Status.OK:
        return "eval" in row or bool(row["valid"])
    return Status(row["status"]).fault is Fault.RECIPE
