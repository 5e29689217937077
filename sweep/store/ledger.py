"""Knows which points and evals are done, going by their content, and saves new rows."""

import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from sweep.analysis.limits import failures_among
from sweep.analysis.validity import Flaw, validity_columns
from sweep.analysis.verdicts import Side, compare_arms
from sweep.columns.schema import EVALS, POINTS
from sweep.core.errors import Status, UsageError
from sweep.core.version import __version__
from sweep.model import PlannedEval, Point, Work
from sweep.plan.plan import Plan
from sweep.store.current import (
    Replacements,
    current_rows,
    rerun_reason,
    skip_reason,
    vouched_for,
    with_checks_passed,
)
from sweep.store.directory import ResultsDirectory
from sweep.store.files import Row
from sweep.store.results import RunInfo, newest_in_each_place
from sweep.store.runs import criteria_of
from sweep.strategy import strategy_for
from sweep.strategy.grid import GridStrategy, ServerKey

_KEYS = {"points": "point_id", "evals": "check_id"}
# Where a row stands in the grid. These can change while what was measured stays the same.
_LABELS = {
    "cell_id",
    "series_id",
    "recipe_family_id",
    "grid_row",
    "arm",
    "arms",
    "axes",
    "workload",
    "search",
    "evals",
    "eval",
    "vouches_for",
    "also_vouches_for",
    "precision",
}
_MAX_TRIES, _LONG_POINT_S = 3, 60  # a point that takes longer is tried only twice
_PUBLISHING_SHARE = 0.05  # of the driver's time, however large the tables grow


class Ledger:
    def __init__(self, plan: Plan, directory: ResultsDirectory, strategy: GridStrategy | None = None) -> None:
        self.plan, self.directory, self.strategy = plan, directory, strategy or strategy_for(plan)
        if plan.config.simulated and any(not row["simulated"] for row in directory.rows["points"].values()):
            raise UsageError(f"{directory.path} holds real results. Rehearse in another results_dir.")
        self.done: dict[str, Row] = {}  # by point_id or check_id
        self._stored: dict[str, list[Row]] = defaultdict(list)
        self._newest: dict[str, Row] = {}  # by row_id, as the run found them
        for table, key in _KEYS.items():
            self._newest |= {r["row_id"]: r for r in newest_in_each_place(directory.rows[table].values())}
            for row in directory.rows[table].values():
                self._stored[row[key]].append(row)
        self.replacements = Replacements(self._newest.values())
        self.superseded = 0  # how many of the rows that the run found are no longer current
        self._tries: Counter[str] = Counter()
        self._only_from: str | None = None
        self._published_at = 0.0
        self._changed = False
        self.begun = False  # until then, the directory is left as it was found
        saved = [row for table in _KEYS for row in directory.rows[table].values()]
        self.inform(
            saved=frozenset(ServerKey(row["recipe_id"], row["repeat"]) for row in saved),
            saved_arms=frozenset(row["arm"] for row in saved),
            answers=directory.answers,
        )

    def inform(self, **news: Any) -> None:
        if (circumstances := replace(self.strategy.circumstances, **news)) != self.strategy.circumstances:
            self.strategy = replace(self.strategy, circumstances=circumstances)

    def works(self) -> Sequence[Work]:
        """The servers that the strategy wants now. An endpoint is one server, whatever the repeats."""
        works = self.strategy.works(self.done)
        if not self.plan.config.url:
            return works
        points, evals = (point for w in works for point in w.points), (c for w in works for c in w.evals)
        return [Work(works[0].server, tuple(points), tuple(evals))]

    def unfinished_run(self) -> Row | None:
        """The last row of the run before this one, if that run was stopped before its end."""
        rows = [
            row for table in _KEYS for row in self.directory.rows[table].values() if row.get("finished_at")
        ]
        if not rows or self.directory.was_finished():
            return None
        return max(rows, key=lambda row: row["finished_at"])

    def resume(self, work: Work, builds: Collection[str], only_from: str | None = None) -> None:
        """Takes up the saved rows that these engine builds would only repeat. With no builds, any will do.

        `only_from` is the `boot_id` of an endpoint's run. What the endpoint did in other runs is past.
        """
        self._only_from = only_from
        if not self.begun:
            self.directory.save_config(self.plan.config_yaml)
        for each in work.evals:
            self._take_up("evals", each, builds)
        # Each row that is taken up may make the strategy ask for another.
        while (left := self.left(work)) and sum(self._take_up("points", p, builds) for p in left.points):
            pass
        self._changed = self.begun = True

    def left(self, work: Work) -> Work | None:
        """What the strategy still wants of one of its servers."""
        points = tuple(point for point in self.strategy.points(work, self.done) if point.id not in self.done)
        evals = tuple(each for each in self.strategy.evals(work, self.done) if each.id not in self.done)
        return Work(work.server, points, evals) if points or evals else None

    def record(
        self,
        table: str,
        row: Row,
        details: pa.Table | None = None,
        samples: pa.Table | None = None,
        traces: Mapping[str, bytes] | None = None,
        flaws: Sequence[Flaw] = (),
    ) -> Row:
        """A point whose flaws may pass is saved, but is left to do, so that its boot measures it again."""
        key = _KEYS[table]
        row = row | {"row_id": f"{row[key]}-{secrets.token_hex(4)}", **self._stamp()}
        if table == "points":
            row |= validity_columns(row, flaws)
        if details is not None:
            for name in (key, "simulated"):
                index = details.schema.get_field_index(name)
                details = details.set_column(index, details.field(name), pa.repeat(row[name], len(details)))
        self.directory.save_observations(row["row_id"], samples, traces or {})
        self.directory.save(table, [row], details)
        self._tries[row[key]] += 1
        if not self._should_retry(row, flaws):
            self.done[row[key]] = row
        self._changed = True
        return row

    def record_boot(self, row: Row) -> None:
        self.directory.save("boots", [row | {"row_id": row["boot_id"], **self._stamp()}])
        self._changed = True

    def fail(self, left: Work | None, outcome: Row) -> list[Row]:
        """Gives each of these points and evals a failed row."""
        if left is None:
            return []
        points = [self.record("points", point.columns() | outcome) for point in left.points]
        return points + [self.record("evals", each.columns() | outcome) for each in left.evals]

    def forget(self, rows: Iterable[Row]) -> None:
        """Puts these failures down to their node, so that neither this run nor a later one keeps them."""
        for row in rows:
            table = "points" if "point_id" in row else "evals"
            lost = row | {"status": Status.NODE_LOST}
            self.directory.save(table, [lost | validity_columns(lost) if table == "points" else lost])
            self.done.pop(row[_KEYS[table]], None)

    def failures(self) -> list[Row]:
        return failures_among(self.done.values(), self.plan.config.limits)

    def publish(self, *, now: bool = False) -> None:
        pause = self.directory.publish_seconds / _PUBLISHING_SHARE
        if not (now or (self._changed and time.monotonic() - self._published_at > pause)):
            return
        stored, simulated = self.directory.rows, self.plan.config.simulated
        works = self.works()
        planned = [point for work in works for point in self.strategy.points(work, self.done)]
        points = current_rows(planned, self.done, stored["points"].values(), simulated)
        recipes = {row["recipe_id"] for row in points}
        wanted = [each for work in works for each in self.strategy.evals(work, self.done)]
        evals = current_rows(wanted, self.done, stored["evals"].values(), simulated)
        evals = [row for row in evals if row["check_id"] in self.done or vouched_for(row) & recipes]
        run = self._run_info(points)
        points = with_checks_passed(points, evals, self._worse_recipes(run, points, evals))
        self.directory.publish(run, points, evals, simulated)
        self.superseded = len(self._newest.keys() - {row["row_id"] for row in (*points, *evals)})
        self._published_at, self._changed = time.monotonic(), False

    def _worse_recipes(self, run: RunInfo, points: Sequence[Row], evals: Sequence[Row]) -> set[str]:
        """Those that an eval shows to be worse than the baseline, or than a tuning run's starting recipe."""
        if run.tuning:
            return {recipe for recipe, did in run.tuning.get("drifted", {}).items() if did}
        # The answers of other runs' rows have not been checked for damage.
        own: list[Any] = [dict.fromkeys(EVALS.names) | row for row in evals if row["check_id"] in self.done]
        if run.bisection or len(run.arms) < 2 or not own:
            return set()
        whole: list[Any] = [dict.fromkeys(POINTS.names) | row for row in points]
        side = Side(run.experiment, run.arms, whole, own, self.directory.answers, failures=(), limits={})
        worse = compare_arms(side, criteria_of(run)).verdicts.worse_evals()
        return {recipe for row in worse for recipe in vouched_for(dict(row))}

    def _take_up(self, table: str, item: Point | PlannedEval, builds: Collection[str]) -> bool:
        """Makes the newest saved row that still holds the item's own, or else notes why there is none."""
        reason = None
        for row in reversed(self._stored[item.id]):
            if passed_over := skip_reason(row, item, builds, self._only_from):
                reason = reason or passed_over
                continue
            if reason := rerun_reason(row, self.plan.config):
                break
            if not self.directory.is_whole(table, row):
                reason = "a file of requests or answers is missing or damaged"
                break
            current = row | {name: value for name, value in item.columns().items() if name in _LABELS}
            if current != row or row["row_id"] not in self._newest:
                self.directory.save(table, [current])  # the journal ends with what is current
            self.done[item.id] = current
            return True
        self.replacements.expect(item, reason)
        return False

    def _should_retry(self, row: Row, flaws: Sequence[Flaw]) -> bool:
        if row.get("valid", True) or row["profiled"] or not row.get("started_at"):
            return False
        tries, status = self._tries[row["point_id"]], Status(row["status"])
        if status in (Status.CLIENT_DIED, Status.CLIENT_PAUSED):
            return tries < 2
        if status is not Status.OK or not all(flaw.may_pass for flaw in flaws):
            return False
        seconds = (row["finished_at"] - row["started_at"]).total_seconds()
        return tries < (_MAX_TRIES if seconds < _LONG_POINT_S else 2)

    def _stamp(self) -> Row:
        return {"experiment": self.plan.experiment, "sweep_version": __version__}

    def _run_info(self, points: list[Row]) -> RunInfo:
        plan, config, left = self.plan, self.plan.config, list(filter(None, map(self.left, self.works())))
        arms = plan.arms
        if plan.history:  # most of its revisions are never booted
            booted = {row["arm"] for row in self.done.values()}
            arms = [arm for arm in arms if arm in booted]
        return RunInfo(
            experiment=plan.experiment,
            command=plan.command,
            arms=list(dict.fromkeys([*arms, *(arm for row in points for arm in row["arms"])])),
            unfinished_points=sum(len(work.points) for work in left),
            unfinished_checks=sum(len(work.evals) for work in left),
            deciding_metrics=list(config.verdict.metrics),
            margin=config.verdict.margin,
            threshold=config.verdict.threshold,
            max_drift=config.verdict.max_drift,
            max_repeats=config.verdict.max_repeats if config.stopping_rule else None,
            limits=config.limits,
            gpu_hour_price=config.gpu_hour_price,
            demand_request_rate=config.demand.request_rate,
            tuning=self.strategy.outcome(self.done),
            bisection=self.strategy.bisection(self.done),
        )
