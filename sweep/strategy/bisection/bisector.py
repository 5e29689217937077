"""The strategy behind `bisect`: it turns rows into a `Search`, and that search's rounds into servers."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property

from sweep.analysis.rows import failed, grouped
from sweep.analysis.symptoms import Row
from sweep.analysis.verdicts import Comparison, Criteria
from sweep.columns.bisection import BisectionOutcome, RevisionInfo, SymptomInfo, TestInfo
from sweep.columns.schema import EVALS, POINTS
from sweep.core.errors import Fault, Status
from sweep.model import PlannedEval, Point, Work
from sweep.model.history import History
from sweep.strategy.bisection.search import SURVEY, Boot, Progress, Search, State, Test
from sweep.strategy.grid import GridStrategy, Rows, ServerKey, width_of

MAX_AT_ONCE = 4  # each further boot beside these would shorten the search by very little
_POINT_NULLS, _EVAL_NULLS = dict.fromkeys(POINTS.names), dict.fromkeys(EVALS.names)


class Servers:
    """Plans the servers of a boot when they are first asked for, as most revisions never are."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.positions = {revision.name: place for place, revision in enumerate(history.revisions)}
        self.by_cell = {item.cell_id: work.server for work in history.works for item in _items(work)}
        self.comparisons: dict[object, Comparison] = {}
        self._works: dict[Boot, list[Work]] = {}
        self._by_recipe: dict[str, int] = {}

    def works_of(self, boots: Set[Boot]) -> list[Work]:
        for boot in boots - self._works.keys():
            self._works[boot] = self.history.works_at(*boot)
            self._by_recipe |= {work.server.recipe_id: boot.position for work in self._works[boot]}
        in_turn = sorted(boots, key=lambda boot: (boot.round, boot.position))
        return [work for boot in in_turn for work in self._works[boot]]

    def boots(self, keys: frozenset[ServerKey]) -> set[Boot]:
        """Those of the keys that belong to a revision which has been asked for."""
        known = (key for key in keys if key.recipe_id in self._by_recipe)
        return {Boot(self._by_recipe[key.recipe_id], key.repeat) for key in known}

    def boot_of(self, work: Work) -> Boot:
        return Boot(self.positions[work.first.arms[0]], work.server.repeat)


@dataclass(frozen=True, kw_only=True)
class Bisector(GridStrategy):
    """Like the tuner, it never replays its choices: the next one follows from the rows as a set."""

    servers: Servers = field(repr=False)

    def works(self, rows: Rows) -> Sequence[Work]:
        if saved := self._saved_works:  # nothing is chosen before their rows are known
            return saved
        search, progress = self._turn(rows)
        boots = {*self._survey, *search.boots}
        for number, positions in enumerate(progress.wanted, max(boot.round for boot in boots) + 1):
            boots |= {Boot(position, number) for position in positions}
        works = self.servers.works_of(boots)
        return [work for work in works if self.points(work, rows) or self.evals(work, rows)]

    def points(self, work: Work, rows: Rows) -> Sequence[Point]:
        cells = self._cells(work, rows)
        return [point for point in work.points if point.cell_id in cells or point.id in rows]

    def evals(self, work: Work, rows: Rows) -> Sequence[PlannedEval]:
        cells = self._cells(work, rows)
        return [each for each in work.evals if each.cell_id in cells or each.id in rows]

    def turns(self, works: Sequence[Work]) -> list[list[Work]]:
        """The two boots of a pair. Their order alternates, which cancels a slow drift."""
        pairs = grouped(works, lambda work: (work.server.repeat, work.first.cell_id))
        return [pair[::-1] if repeat % 2 else pair for (repeat, _), pair in pairs.items()]

    def bisection(self, rows: Rows) -> BisectionOutcome:
        (search, progress), history = self._turn(rows), self.servers.history
        symptom = None
        if found := search.symptom:
            symptom = SymptomInfo(
                kind=found.kind, cell_id=found.cell_id, metric=found.metric, at_boot=found.at_boot
            )
        return BisectionOutcome(
            answer=progress.answer,
            noun=history.noun,
            revisions=[
                RevisionInfo(id=each.id, name=each.name, subject=each.commit.subject if each.commit else None)
                for each in history.revisions
            ],
            symptom=symptom,
            ends=_info(progress.ends),
            steps=[_info(step) for step in sorted(progress.steps, key=lambda step: step.before)],
            first_bad=progress.first_bad,
            candidates=progress.candidates if progress.is_over else [],
            skipped=sorted(search.skipped),
            is_explained=progress.is_explained,
        )

    @property
    def _survey(self) -> list[Boot]:
        return [Boot(0, SURVEY), Boot(len(self.servers.positions) - 1, SURVEY)]

    @cached_property
    def _saved_works(self) -> list[Work]:
        servers, known = self.servers, self.circumstances
        positions = (servers.positions[arm] for arm in known.saved_arms if arm in servers.positions)
        servers.works_of({Boot(position, SURVEY) for position in positions})  # which gives their recipes' ids
        works = servers.works_of(servers.boots(known.saved))
        return [work for work in works if ServerKey(work.server.recipe_id, work.server.repeat) in known.saved]

    def _cells(self, work: Work, rows: Rows) -> Sequence[str]:
        if self._saved_works:
            return list(self.servers.by_cell)
        return self._turn(rows)[0].cells_of(self.servers.boot_of(work))

    def _turn(self, rows: Rows) -> tuple[Search, Progress]:
        """A strategy is asked far more often than it hears something new, so the last answer is kept."""
        if (news := tuple(row["row_id"] for row in rows.values())) not in self._last_turn:
            self._last_turn.clear()
            search = self._search(rows)
            room = max(self._at_once(search) - len(search.running), 0)
            self._last_turn[news] = search, search.progress(room)
        return self._last_turn[news]

    @cached_property
    def _last_turn(self) -> dict[tuple[str, ...], tuple[Search, Progress]]:
        return {}

    def _search(self, rows: Rows) -> Search:
        servers, settings = self.servers, self.plan.config.verdict
        placed = servers.boots(self.circumstances.placed)
        boots: dict[Boot, dict[str, Row]] = {boot: {} for boot in placed}
        for row in rows.values():
            boot = Boot(servers.positions[row["arm"]], row["repeat"])
            nulls = _EVAL_NULLS if "eval" in row else _POINT_NULLS
            boots.setdefault(boot, {})[row["cell_id"]] = nulls | dict(row)
            if Status(row["status"]).fault is Fault.INFRASTRUCTURE:
                placed.add(boot)  # it may never have had GPUs, but only this run can have made such a row
        return Search(
            last=len(servers.positions) - 1,
            cells=list(servers.by_cell),
            boots=boots,
            placed=placed,
            criteria=Criteria(settings.metrics, settings.margin, max_drift=settings.max_drift),
            max_pairs=settings.max_repeats,
            answers=self.circumstances.answers,
            comparisons=servers.comparisons,
        )

    def _at_once(self, search: Search) -> int:
        cells = [search.symptom.cell_id] if search.symptom else search.cells
        width = max(width_of(self.servers.by_cell[cell], self.plan.config) for cell in cells)
        return min(max(self.circumstances.gpus // width, 1), MAX_AT_ONCE)


def _items(work: Work) -> list[Point | PlannedEval]:
    return [*work.points, *work.evals]


def _info(test: Test) -> TestInfo:
    # The gate has nothing against a candidate whose baseline failed.
    failures = (f"{row['arm']} failed: {row['status']}." for row in failed(old for old, _ in test.pairs))
    return TestInfo(
        before=test.before,
        after=test.after,
        pairs=[(before["row_id"], after["row_id"]) for before, after in test.pairs],
        is_worse=test.state is State.WORSE,
        reason=test.finding.reason if test.finding else next(failures, None),
        change=test.finding.change if test.finding else None,
    )
