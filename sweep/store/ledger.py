"""Which of a plan's points and checks are done, going by their content."""

import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Iterable

import pyarrow as pa

import sweep
from sweep.errors import INFRASTRUCTURE, UsageError
from sweep.metrics import within_limits
from sweep.plan.plan import Plan
from sweep.plan.search import next_probe
from sweep.plan.values import Check, Point, Work
from sweep.store.current import current_rows, newest_in_each_place, with_checks_passed
from sweep.store.directory import ResultsDirectory
from sweep.store.files import Row
from sweep.store.results import RunInfo

_KEYS = {"points": "point_id", "evals": "check_id"}
# Where a row stands in the grid. These can change while what was measured stays the same.
_LABELS = {
    "cell_id",
    "series_id",
    "recipe_family_id",
    "grid_row",
    "arm",
    "arms",
    "workload",
    "search",
    "evals",
    "eval",
    "vouches_for",
}
_PUBLISHING_SHARE = 0.05  # of the driver's time, however large the tables grow


class Ledger:
    def __init__(self, plan: Plan, directory: ResultsDirectory) -> None:
        self.plan, self.directory = plan, directory
        if plan.config.simulated and any(not row["simulated"] for row in directory.rows["points"].values()):
            raise UsageError(f"{directory.path} holds real results. Rehearse in another results_dir.")
        self.done: dict[str, Row] = {}  # by point_id or check_id
        self._stored: dict[str, list[Row]] = defaultdict(list)
        self._newest: set[str] = set()
        for table, key in _KEYS.items():
            self._newest.update(row["row_id"] for row in newest_in_each_place(directory.rows[table].values()))
            for row in directory.rows[table].values():
                self._stored[row[key]].append(row)
        self._published_at = 0.0
        self._changed = False
        self.begun = False  # until then, the directory is left as it was found

    def resume(self, work: Work, builds: Collection[str]) -> None:
        """Takes up the rows that these engine builds would only repeat; with none known, any build's."""
        if not self.begun:
            self.directory.save_config(self.plan.config_yaml)
        for check in work.checks:
            self._take_up("evals", check, builds)
        for point in work.points:
            while (missing := self._next_of(point)) and self._take_up("points", missing, builds):
                pass
        self._changed = self.begun = True

    def left(self, work: Work) -> Work | None:
        points = tuple(point for point in work.points if self._next_of(point))
        checks = tuple(check for check in work.checks if check.id not in self.done)
        return Work(work.server, points, checks) if points or checks else None

    def probed(self, point: Point) -> dict[int, bool]:
        """A search's outcomes so far."""
        passed: dict[int, bool] = {}
        while point.search and (level := next_probe(point.search, passed)):
            if (row := self.done.get(point.probe(level).id)) is None:
                break
            passed[level] = within_limits(row, point.search.limits)
            if not row.get("started_at"):  # its server never came up
                break
        return passed

    def record(self, table: str, row: Row, details: pa.Table | None = None) -> Row:
        key = _KEYS[table]
        row = row | {"row_id": f"{row[key]}-{secrets.token_hex(4)}", **self._stamp()}
        if details is not None:
            for name in (key, "simulated"):
                index = details.schema.get_field_index(name)
                details = details.set_column(index, name, pa.repeat(row[name], len(details)))
        self.directory.save(table, [row], details)
        self.done[row[key]], self._changed = row, True
        return row

    def record_boot(self, row: Row) -> None:
        self.directory.save("boots", [row | {"row_id": row["boot_id"], **self._stamp()}])
        self._changed = True

    def fail(self, work: Work, outcome: Row) -> list[Row]:
        """Gives a failed row to everything that is left of `work`."""
        points = [self.record("points", p.columns() | outcome) for p in map(self._next_of, work.points) if p]
        checks = [check for check in work.checks if check.id not in self.done]
        return points + [self.record("evals", check.columns() | outcome) for check in checks]

    def forget(self, rows: Iterable[Row]) -> None:
        """Puts these failures down to their node, so that neither this run nor a later one keeps them."""
        for row in rows:
            table = "points" if "point_id" in row else "evals"
            self.directory.save(table, [row | {"status": "node_lost"}])
            self.done.pop(row[_KEYS[table]], None)

    def failures(self) -> list[Row]:
        """A probe that overloads a server is a finding, so long as a lighter one worked."""
        rows = self.done.values()
        working = {row["server_id"] for row in rows if row["status"] == "ok"}
        findings = {row["row_id"] for row in rows if row.get("search") and row.get("started_at")}
        return [
            row
            for row in rows
            if row["status"] != "ok" and not (row["row_id"] in findings and row["server_id"] in working)
        ]

    def publish(self, *, now: bool = False) -> None:
        pause = self.directory.publish_seconds / _PUBLISHING_SHARE
        if not (now or (self._changed and time.monotonic() - self._published_at > pause)):
            return
        plan, stored, simulated = self.plan, self.directory.rows, self.plan.config.simulated
        planned = [probe for point in plan.points for probe in self._probes(point)]
        points = current_rows(planned, self.done, stored["points"].values(), simulated)
        recipes = {row["recipe_id"] for row in points}
        evals = current_rows(plan.checks, self.done, stored["evals"].values(), simulated)
        evals = [row for row in evals if row["check_id"] in self.done or row["vouches_for"] in recipes]
        self.directory.publish(self._run_info(points), with_checks_passed(points, evals), evals)
        self._published_at, self._changed = time.monotonic(), False

    def _take_up(self, table: str, item: Point | Check, builds: Collection[str]) -> bool:
        for row in reversed(self._stored[item.id]):
            if row["status"] in INFRASTRUCTURE or (builds and row.get("engine_build") not in builds):
                continue
            if item.server.url and row["status"] == "probe_failed":  # a wrong key, say; no boot is at stake
                continue
            if self.plan.config.retry_failed and row["status"] != "ok":
                return False
            if not self.directory.is_whole(table, row):
                return False
            current = row | {name: value for name, value in item.columns().items() if name in _LABELS}
            if current != row or row["row_id"] not in self._newest:
                self.directory.save(table, [current])  # the journal ends with what is current
            self.done[item.id] = current
            return True
        return False

    def _probes(self, point: Point) -> list[Point]:
        """The point itself, or those of a search: the ones made and the next."""
        if point.search is None:
            return [point]
        return [*map(point.probe, sorted(self.probed(point))), *filter(None, [self._next_of(point)])]

    def _next_of(self, point: Point) -> Point | None:
        if point.search is None:
            return None if point.id in self.done else point
        passed = self.probed(point)
        given_up = any(not self.done[point.probe(level).id].get("started_at") for level in passed)
        level = None if given_up else next_probe(point.search, passed)
        return point.probe(level) if level else None

    def _stamp(self) -> Row:
        return {"experiment": self.plan.experiment, "sweep_version": sweep.__version__}

    def _run_info(self, points: list[Row]) -> RunInfo:
        plan, config = self.plan, self.plan.config
        return RunInfo(
            experiment=plan.experiment,
            command=plan.command,
            arms=list(dict.fromkeys([*plan.arms, *(arm for row in points for arm in row["arms"])])),
            unfinished_points=sum(self._next_of(point) is not None for point in plan.points),
            unfinished_checks=sum(check.id not in self.done for check in plan.checks),
            deciding_metrics=list(config.verdict.metrics),
            margin=config.verdict.margin,
            limits=config.limits,
            gpu_hour_price=config.gpu_hour_price,
        )
