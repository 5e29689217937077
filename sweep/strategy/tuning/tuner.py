"""The strategy behind `tune.boots`: it tries the most promising candidates, and then confirms the best."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

from sweep.analysis.best import candidate_entry
from sweep.analysis.divergence import has_logprobs
from sweep.analysis.names import own_axes
from sweep.analysis.statistics import SINGLE_RUN_THRESHOLD, Verdict
from sweep.analysis.symptoms import compare_pairs
from sweep.analysis.verdicts import Criteria
from sweep.columns.schema import EVALS
from sweep.columns.tuning import Finalist, TuningOutcome
from sweep.config.run import Config
from sweep.model import PlannedEval, Point, Work
from sweep.plan.plan import Plan
from sweep.plan.tuning import confirming_boots, same_candidates
from sweep.strategy.grid import GridStrategy, Rows, ServerKey, width_of
from sweep.strategy.tuning.models import Reading
from sweep.strategy.tuning.optimiser import Optimiser
from sweep.strategy.tuning.room import foresight
from sweep.strategy.tuning.trial import Row, Trial

_FOR_AN_INTERVAL = 2  # fresh boots


class Candidates:
    """A candidate is known by its `recipe_id`. The first is the starting recipe."""

    def __init__(self, plan: Plan) -> None:
        self._works = {ServerKey(work.server.recipe_id, 0): work for work in plan.works}
        self.places = {work.server.recipe_id: place for place, work in enumerate(plan.works)}
        self.start = plan.works[0].server.recipe_id
        groups = same_candidates(plan.works)
        self.count = len(groups)
        # The first of a group is the one to boot. A starting recipe that the axes miss has no values on them,
        # so it teaches the optimiser nothing, unless one that spells out its defaults has.
        on_axes = {
            group[0].server.recipe_id: labelled
            for group in groups
            if (labelled := next((work for work in group if _is_on_axes(work, plan)), None))
        }
        self.settings = _settings(on_axes)
        known = foresight(on_axes, has_limits=bool(plan.config.limits))
        self.optimiser = Optimiser(self.settings, plan.config.tune.seed, known)
        self.drifts: dict[tuple[str, str], Verdict] = {}  # by two rows' ids, as answers are slow to read

    def work(self, key: ServerKey) -> Work:
        """Repeat 0 is a trial. A later repeat measures the recipe again, and needs no evals."""
        if key not in self._works:
            trial = self._works[ServerKey(key.recipe_id, 0)]
            server = replace(trial.server, repeat=key.repeat)
            self._works[key] = Work(server, tuple(replace(p, server=server, evals=()) for p in trial.points))
        return self._works[key]


def _is_on_axes(work: Work, plan: Plan) -> bool:
    is_split = work.server.role != "aggregated"
    return bool(work.server.axes) or not own_axes(plan.config.axes.choices, is_split=is_split)


def _settings(works: Mapping[str, Work]) -> dict[str, dict[str, str]]:
    """For each candidate, its values of the settings in which candidates differ. Empty if it has none."""
    by_concurrency = len({work.points[0].recipe_family_id for work in works.values()}) < len(works)
    found = {recipe_id: _settings_of(work, by_concurrency) for recipe_id, work in works.items()}
    names = dict.fromkeys(name for own in found.values() for name in own)
    varying = [name for name in names if len({own.get(name) for own in found.values()}) > 1]
    return {recipe_id: {name: own.get(name, "") for name in varying} for recipe_id, own in found.items()}


def _settings_of(work: Work, by_concurrency: bool) -> dict[str, str]:
    """A layout is just a row of the grid with a number of GPUs. Nothing here looks inside it."""
    server, heaviest = work.server, max(point.load.concurrency or 0 for point in work.points)
    return {
        "model": server.model,
        "engine": str(server.engine),
        "gpus": str(server.gpus),
        "row": work.points[0].grid_row,
        "concurrency": str(heaviest) if by_concurrency else "",  # if a flag is computed from it
        **dict(server.axes),
    }


@dataclass(frozen=True)
class Standings:
    """`boots` holds every server that was begun: each candidate's trial, and the repeats that confirm one."""

    candidates: Candidates
    boots: Mapping[ServerKey, Trial]
    budget: int
    drifted: dict[str, bool] = field(default_factory=dict)  # of those compared with the starting recipe

    @cached_property
    def trials(self) -> dict[str, Trial]:
        return {key.recipe_id: trial for key, trial in self.boots.items() if not key.repeat}

    @property
    def spent(self) -> int:
        return sum(trial.was_booted for trial in self.boots.values())

    @property
    def unspent(self) -> int:
        return max(self.budget - self.spent, 0)

    @cached_property
    def observations(self) -> tuple[dict[str, float], list[str]]:
        """The scores and the failures that the optimiser is told. The repeats are left to test its choice."""
        known = self.candidates.settings
        over = {name: trial for name, trial in self.trials.items() if trial.is_over and name in known}
        failed = [name for name, trial in over.items() if trial.failed]
        scores = {name: trial.training_score for name, trial in over.items() if not trial.failed}
        return {name: score for name, score in scores.items() if score}, failed

    @cached_property
    def readings(self) -> dict[tuple[str, int], Reading]:
        """By candidate and users, for the candidates whose scores the optimiser is told."""
        trials = {name: self.trials[name] for name in self.observations[0]}
        return {(name, users): one for name, each in trials.items() for users, one in each.readings.items()}

    @cached_property
    def leader(self) -> str | None:
        """The contender whose trial scored highest. The starting recipe comes first, and so wins a tie.

        One that comes too late to be confirmed displaces a confirmed one, or the starting recipe, only by
        more than luck explains.
        """
        scores, start = self._contenders, self.candidates.start
        best = max(scores, key=scores.__getitem__, default=None)
        repeats = sum(key.recipe_id == best and key.repeat > 0 for key in self.boots)
        if best is None or best == start or repeats + self.unspent >= _FOR_AN_INTERVAL:
            return best
        close = [name for name in scores if scores[name] * (1 + SINGLE_RUN_THRESHOLD) >= scores[best]]
        holders = [n for n in close if n != start and len(self._fair_scores(n)) >= _FOR_AN_INTERVAL]
        if start in close and not repeats + self.unspent:  # even one fresh boot would compare the two fairly
            holders.append(start)
        return max(holders, key=scores.__getitem__, default=best)

    @property
    def winner(self) -> str | None:
        start, leader = self.candidates.start, self.leader
        if leader is None or start not in self._contenders or not self._fair_scores(leader):
            return leader
        return leader if self._ranked_score(leader) > self._ranked_score(start) else start

    def outcome(self, finished: bool) -> TuningOutcome:
        return TuningOutcome(
            budget=self.budget,
            boots=self.spent,
            finished=finished,
            candidates=self.candidates.count,
            tried=sum(trial.is_over for trial in self.trials.values()),
            failed=sum(trial.failed for trial in self.trials.values()),
            ended_early=sum(trial.ended_early for trial in self.trials.values()),
            start=self._finalist(self.candidates.start),
            leader=self._finalist(self.leader) if self.leader else None,
            winner=self._finalist(self.winner) if self.winner else None,
            drifted=self.drifted,
        )

    @cached_property
    def _contenders(self) -> dict[str, float]:
        """The scores of the recipes that passed their evals, and never failed or missed the limits."""
        over = {key: trial for key, trial in self.boots.items() if trial.is_over}
        out = {key.recipe_id for key, each in over.items() if not each.score and (each.failed or each.misses)}
        trials = {name: each for name, each in self.trials.items() if each.is_over and name not in out}
        return {name: each.score for name, each in trials.items() if each.score and each.can_win}

    def _ranked_score(self, recipe_id: str) -> float:
        """The score that the report's ranking gives it."""
        own = [each for key, each in self.boots.items() if key.recipe_id == recipe_id and each.is_over]
        rows = [row for each in own for row in each.measured]
        return candidate_entry(rows, own[0].limits, is_start=recipe_id == self.candidates.start).score or 0

    def _fair_scores(self, recipe_id: str) -> list[float]:
        """The starting recipe was not chosen for its score, so its trial counts too."""
        first = 0 if recipe_id == self.candidates.start else 1
        own = [each for key, each in self.boots.items() if key.recipe_id == recipe_id and key.repeat >= first]
        return [each.score for each in own if each.is_over and each.score and not each.is_open]

    def _finalist(self, recipe_id: str) -> Finalist:
        trial = self.trials.get(recipe_id)
        return Finalist(
            recipe_id=recipe_id,
            settings=self.candidates.settings.get(recipe_id, {}),
            row_id=trial.entry.peak[0]["row_id"] if trial and trial.entry.peak else None,
            scores=self._fair_scores(recipe_id),
        )


@dataclass(frozen=True)
class NextBoots:
    standings: Standings
    config: Config
    gpus: int

    @cached_property
    def keys(self) -> list[ServerKey]:
        """Trials come first, until only the boots for confirming are left. Those wait for the last trial.

        Any that confirming turns out not to need go to further trials.
        """
        standings, start = self.standings, self.standings.candidates.start
        of_leader, of_start = confirming_boots(standings.budget)
        baseline = standings.trials.get(start)
        has_no_score = baseline and baseline.is_over and not baseline.score
        for_start = [] if has_no_score else self._repeats(start, of_start)
        unspent = standings.unspent
        trials = list(islice(self._trials(), max(unspent - of_leader - len(for_start), 0)))
        if trials or not all(trial.is_over for trial in standings.trials.values()):
            return [ServerKey(name, 0) for name in trials]
        if standings.leader is None:  # there is nothing to confirm, so the search may as well go on
            return [ServerKey(name, 0) for name in islice(self._trials(), unspent)]
        wanted = [] if standings.leader == start else self._repeats(standings.leader, of_leader) + for_start
        if wanted or not all(boot.is_over for boot in standings.boots.values()):
            return sorted(wanted, key=lambda key: key.repeat)[:unspent]  # in turns, in case the speed drifts
        spare = min(unspent, max(unspent // 2, 1))  # the rest can confirm one of these that takes the lead
        return [ServerKey(name, 0) for name in islice(self._trials(), spare)]

    def _repeats(self, recipe_id: str, count: int) -> list[ServerKey]:
        keys = (ServerKey(recipe_id, repeat) for repeat in range(1, count + 1))
        return [key for key in keys if key not in self.standings.boots]

    def _trials(self) -> Iterator[str]:
        """As many as it takes to fill the cluster.

        The first may be too wide for the GPUs that are free. It then waits for them, since narrow trials
        would otherwise keep it out for ever. The others are chosen from those that fit beside it.
        """
        trials, candidates = self.standings.trials, self.standings.candidates
        pending = [name for name, trial in trials.items() if not trial.is_over]
        running, known = len(pending), candidates.settings
        free = max(self.gpus, 1) - sum(map(self._width, pending))
        while free > 0 and len(pending) < (self.config.tune.parallel or self.standings.budget):
            ruled_out = {name for name in (*trials, *pending) if name in known}
            if len(pending) > running:
                ruled_out.update(name for name in known if self._width(name) > free)
            if candidates.start not in (*trials, *pending):
                choice = candidates.start
            elif len(ruled_out) < len(known):
                scores, failed = self.standings.observations
                readings, awaited = self.standings.readings, known.keys() & pending
                choice = candidates.optimiser.choose(scores, failed, readings, awaited, ruled_out)
            else:
                return
            yield choice
            pending.append(choice)
            free -= self._width(choice)

    def _width(self, recipe_id: str) -> int:
        return width_of(self.standings.candidates.work(ServerKey(recipe_id, 0)).server, self.config)


@dataclass(frozen=True, kw_only=True)
class Tuner(GridStrategy):
    """It never replays its earlier choices. Whatever has a row was tried, and the next choice follows from
    those rows as a set, so a run resumes from any point and goes on when its budget is raised.
    """

    candidates: Candidates = field(repr=False)
    loads: GridStrategy  # names the points of one server: all of them, or the steps of a search

    def works(self, rows: Rows) -> Sequence[Work]:
        if saved := self._own(self.circumstances.saved):  # nothing is chosen before their rows are known
            return list(map(self.candidates.work, saved))
        turn = self._turn(rows)
        return list(map(self.candidates.work, (*turn.standings.boots, *turn.keys)))

    def points(self, work: Work, rows: Rows) -> Sequence[Point]:
        if self.circumstances.saved:  # or rows would be lost of a trial that only now looks hopeless
            return self.loads.points(work, rows)
        return self._trial(work, rows).points

    def evals(self, work: Work, rows: Rows) -> Sequence[PlannedEval]:
        return work.evals if self.circumstances.saved else self._trial(work, rows).evals

    def outcome(self, rows: Rows) -> TuningOutcome:
        turn = self._turn(rows)
        finished = all(trial.is_over for trial in turn.standings.boots.values()) and not turn.keys
        return turn.standings.outcome(finished)

    def _trial(self, work: Work, rows: Rows) -> Trial:
        begun = self._turn(rows).standings.boots.get(ServerKey(work.server.recipe_id, work.server.repeat))
        return begun or self._new_trial(work, rows)

    def _new_trial(self, work: Work, rows: Rows) -> Trial:
        trial = Trial(work, self.loads.points(work, rows), rows, self.plan.config.limits)
        if work.server.recipe_id == self.candidates.start:
            return replace(trial, is_reference=any(each.eval.kind == "drift" for each in work.evals))
        return replace(trial, drifted=bool(self._drifted(work, rows)))

    def _drifted(self, work: Work, rows: Rows) -> bool | None:
        """None unless both it and the starting recipe have log-probabilities that can be compared."""

        def drift_rows(of: Work) -> dict[str, Row]:
            done = (rows[each.id] for each in of.evals if each.id in rows)
            return {row["eval"]: row for row in done if has_logprobs(row)}

        before, after = (
            drift_rows(self.candidates.work(ServerKey(self.candidates.start, 0))),
            drift_rows(work),
        )
        verdicts = {self._drift_verdict(before[name], after[name]) for name in before.keys() & after.keys()}
        return Verdict.DRIFTED in verdicts if verdicts - {Verdict.NOT_MEASURED} else None

    def _drift_verdict(self, start: Row, row: Row) -> Verdict:
        if (key := (start["row_id"], row["row_id"])) not in self.candidates.drifts:
            nulls = dict.fromkeys(EVALS.names)
            pair = nulls | start, nulls | row | {"cell_id": start["cell_id"]}
            criteria = Criteria((), 0, max_drift=self.plan.config.verdict.max_drift)
            verdicts = compare_pairs([pair], criteria, self.circumstances.answers).verdicts
            [self.candidates.drifts[key]] = verdicts.all()
        return self.candidates.drifts[key]

    def _turn(self, rows: Rows) -> NextBoots:
        """A strategy is asked far more often than it hears something new, so the last answer is kept."""
        if (news := tuple(row["row_id"] for row in rows.values())) not in self._last_turn:
            self._last_turn.clear()
            standings = self._standings(dict(rows))
            self._last_turn[news] = NextBoots(standings, self.plan.config, self.circumstances.gpus)
        return self._last_turn[news]

    @cached_property
    def _last_turn(self) -> dict[tuple[str, ...], NextBoots]:
        return {}

    def _standings(self, rows: Rows) -> Standings:
        """The gain is measured on the repeats and the starting recipe, so those are never given up."""
        with_rows = {ServerKey(row["recipe_id"], row["repeat"]) for row in rows.values()}
        begun = self._own(self.circumstances.placed | with_rows)
        boots = {key: self._new_trial(self.candidates.work(key), rows) for key in begun}
        trials = {key: trial for key, trial in boots.items() if not key.repeat}
        to_beat = max((trial.score or 0 for trial in trials.values() if trial.can_win), default=0)
        trials.pop(ServerKey(self.candidates.start, 0), None)
        rivals = {key: replace(trial, to_beat=to_beat) for key, trial in trials.items()}
        compared = {key.recipe_id: self._drifted(trial.work, rows) for key, trial in rivals.items()}
        drifted = {name: did for name, did in compared.items() if did is not None}
        return Standings(self.candidates, boots | rivals, self.plan.config.tune.boots or 0, drifted)

    def _own(self, keys: frozenset[ServerKey]) -> list[ServerKey]:
        places = self.candidates.places
        own = (key for key in keys if key.recipe_id in places)
        return sorted(own, key=lambda key: (key.repeat, places[key.recipe_id]))
