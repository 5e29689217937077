"""Saves the rows and the log of one boot."""

import os
import re
import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import Any, Protocol

from sweep.analysis.names import Names, lengths_name
from sweep.core.errors import Failure, RunnerBug, Status
from sweep.core.redact import scrub, secrets_in
from sweep.measure.measurer import Result
from sweep.model import Server, Work
from sweep.model.parts import parts_of
from sweep.store.files import Row
from sweep.store.ledger import Ledger

RUNNER_LOG = "logs/runner.log"  # holds the traceback of a bug that belongs to no boot
# In bytes, so that a whole name stays within the 255 that file systems allow.
_MAX_NAME_PART, _MAX_SERVER_NAME = 30, 80


class Watcher(Protocol):
    """Whoever shows the run's progress."""

    def say(self, line: str) -> None: ...
    def resumed(self) -> None: ...
    def booting(self, boot: Row) -> None: ...
    def saved(self, row: Row) -> None: ...
    def ended(self, boot: Row) -> None: ...
    def refresh(self) -> None: ...


def log_name(work: Work, names: Names, boot_id: str) -> str:
    """For example `b200_vllm_tp4-ep4_1024x1024_baseline_repeat1_3fa9c1d2`. Repeats count from 1."""
    server = work.server
    name = names.server([work.first.columns()], without=["hardware", "engine", "lengths"])
    loads = dict.fromkeys(lengths_name(point.columns()) or point.workload for point in work.points)
    parts = (
        _plain(str(server.hardware)),
        _plain(str(server.engine)),
        _plain(re.sub(r"[_+]", "-", name.lower()), _MAX_SERVER_NAME),
        _plain("+".join(loads).replace("/", "x") or "evals"),
        _plain("+".join(work.first.arms)),
        f"repeat{server.repeat + 1}",
        boot_id.rpartition("-")[2],
    )
    return "_".join(parts)


def _plain(text: str, length: int = _MAX_NAME_PART) -> str:
    """Only ASCII is kept, since nodes and drivers need not agree on how file names are encoded."""
    return re.sub(r"[^\w+]+", "-", text, flags=re.ASCII).strip("-")[:length]


def new_boot_id(server: Server) -> str:
    return f"{server.id}-{secrets.token_hex(4)}"


def record_failure(work: Work, failure: Failure, ledger: Ledger, watcher: Watcher) -> None:
    """Gives a failed row to all that is left of a server that never got as far as a boot."""
    outcome = {"status": failure.status, "error": scrub(failure.message, _secrets_of_work(work))}
    if isinstance(failure, RunnerBug):
        outcome["log"] = RUNNER_LOG
        ledger.directory.append_log(RUNNER_LOG, failure.traceback)
    for row in ledger.fail(ledger.left(work), outcome):
        watcher.saved(row)


class Recorder(AbstractContextManager["Recorder"]):
    """Follows one boot. On leaving its `with` block, it saves the boot's own row."""

    def __init__(
        self,
        work: Work,
        origin: Row,
        ledger: Ledger,
        watcher: Watcher,
        was_shared: Callable[[], bool | None] = lambda: None,
        on_ready: Callable[[], None] = lambda: None,
    ) -> None:
        self._work, self._ledger, self._watcher = work, ledger, watcher
        self._was_shared, self._on_ready = was_shared, on_ready
        server, arms = work.server, work.first.arms
        self._secrets = _secrets_of_work(work)
        self._origin = {"boot_id": new_boot_id(server)} | origin
        if not server.url:
            self._log_stem = f"logs/{log_name(work, ledger.plan.names, self._origin['boot_id'])}"
            self._origin["log"] = self._log_of(parts_of(server)[0].log_name)
            ledger.directory.append_log(self._origin["log"], "")
        self.boot = server.columns() | self._origin
        self.boot |= {"arm": arms[0], "arms": list(arms), "started_at": datetime.now(UTC)}
        self.failure: Failure | None = None
        self.saved = 0
        watcher.booting(self.boot)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._work.server.url:
            status = Status.INTERRUPTED if error else Status.OK
            self.boot |= {"finished_at": datetime.now(UTC), "status": status} | self._outcome()
            self._ledger.record_boot(self.boot)
            self._watcher.ended(self.boot)

    def left(self) -> Work | None:
        return self._ledger.left(self._work)

    def log(self, text: str, part: str) -> None:
        if text:
            self._ledger.directory.append_log(self._log_of(part), scrub(text, self._secrets))

    def blame(self, part: str) -> None:
        self._ledger.directory.append_log(self._log_of(part), "")
        self.describe({"log": self._log_of(part)})

    def describe(self, columns: dict[str, Any]) -> None:
        self.boot |= columns
        self._origin |= {name: value for name, value in columns.items() if name != "ready_at"}
        if "ready_at" in columns:
            self._was_shared()  # a neighbour that left during the boot disturbed no point
            self._on_ready()
            self._watcher.refresh()

    def save(self, result: Result) -> None:
        row, details, is_point = result.row | self._origin, result.details, "point_id" in result.row
        if is_point:
            row["node_shared"] = self._was_shared()
        if row.get("error"):  # a server may quote the key that it refused
            row["error"] = scrub(row["error"], self._secrets)
        if row.get("warnings"):
            row["warnings"] = [scrub(warning, self._secrets) for warning in row["warnings"]]
        if details is not None and row.get("failed"):
            errors = [error and scrub(error, self._secrets) for error in details["error"].to_pylist()]
            index = details.schema.get_field_index("error")
            details = details.set_column(index, details.field("error"), [errors])
        table = "points" if is_point else "evals"
        self._watcher.saved(
            self._ledger.record(table, row, details, result.samples, result.traces, result.flaws)
        )
        self.saved += 1
        self._ledger.publish()

    def fail(self, failure: Failure) -> None:
        """Notes why the boot ended. The scheduler then decides whether any row is charged with it."""
        self.failure = failure
        if isinstance(failure, RunnerBug):
            text = scrub(f"\n{failure.traceback}\n", self._secrets)
            self._ledger.directory.append_log(self._origin["log"], text)

    def fail_remaining(self) -> list[Row]:
        return self._charge(self.left())

    def fail_next(self) -> None:
        if left := self.left():
            self._charge(Work(left.server, left.points[:1], () if left.points else left.evals[:1]))

    def _log_of(self, part: str) -> str:
        return ".".join(filter(None, [self._log_stem, part, "log"]))

    def _charge(self, work: Work | None) -> list[Row]:
        rows = self._ledger.fail(work, self._origin | self._outcome())
        for row in rows:
            self._watcher.saved(row)
        return rows

    def _outcome(self) -> Row:
        failure = self.failure
        return {"status": failure.status, "error": scrub(failure.message, self._secrets)} if failure else {}


def _secrets_of_work(work: Work) -> set[str]:
    return secrets_of(work.server).union(*(point.load.secrets for point in work.points))


def secrets_of(server: Server) -> set[str]:
    members = {member.role: member for member in server.members}.values()
    found = (secrets_in((*m.argv, "--api-key", m.api_key or ""), {**os.environ, **m.env}) for m in members)
    return secrets_in((), {f"headers.{name}": value for name, value in server.headers}).union(*found)
