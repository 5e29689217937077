"""Turns one boot's events into saved rows and a log."""

import os
import re
import secrets
from collections.abc import Callable
from typing import Any, Protocol

from sweep.plan.labels import lengths_label
from sweep.plan.values import Work
from sweep.redact import scrub, secrets_in
from sweep.serve.events import Described, Event, Failed, Graded, Logged, Measured, now
from sweep.store.files import Row
from sweep.store.ledger import Ledger

_MAX_NAME_PART = 40  # bytes, so that a whole name stays within the 255 that file systems allow


class Watcher(Protocol):
    """Whoever shows the run's progress."""

    def say(self, line: str) -> None: ...
    def resumed(self) -> None: ...
    def booting(self, boot: Row) -> None: ...
    def saved(self, row: Row) -> None: ...
    def ended(self, boot: Row) -> None: ...
    def refresh(self) -> None: ...


def log_name(work: Work, boot_id: str) -> str:
    """For example `b200_vllm_tp4-ep4_1024x1024_baseline_repeat1_3fa9c1d2`. Repeats count from 1."""
    server, columns = work.server, work.server.columns()
    sizes = [f"{name}{columns[name]}" for name in ("ep", "pp", "dp") if (columns.get(name) or 1) > 1]
    layout = [f"tp{columns['tp'] or 1}", *sizes, *["dpa"] * bool(columns["dp_attention"])]
    lengths = dict.fromkeys(lengths_label(point.columns()).replace("/", "x") for point in work.points)
    parts = (
        str(server.hardware),
        str(server.engine),
        "-".join(layout),
        "+".join(lengths) or "evals",
        "+".join((work.points or work.checks)[0].arms),
        f"repeat{server.repeat + 1}",
        boot_id.rpartition("-")[2],
    )
    # Only ASCII is kept, since nodes and drivers need not agree on how file names are encoded.
    return "_".join(
        re.sub(r"[^\w+]+", "-", part, flags=re.ASCII).strip("-")[:_MAX_NAME_PART] for part in parts
    )


class Recorder:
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
        server = work.server
        self._secrets = secrets_in(
            (*server.argv, "--api-key", server.api_key or ""), {**os.environ, **server.env}
        )
        boot_id = f"{server.id}-{secrets.token_hex(4)}"
        self._origin = origin | {"boot_id": boot_id}
        arms = (work.points or work.checks)[0].arms
        self.boot = (
            server.columns() | self._origin | {"arm": arms[0], "arms": list(arms), "started_at": now()}
        )
        self.failure: Failed | None = None
        self.saved = 0
        self._last_status = None
        if not server.url:
            self._origin["log"] = self.boot["log"] = f"logs/{log_name(work, boot_id)}.log"
            ledger.directory.append_log(self._origin["log"], "")
        watcher.booting(self.boot)

    def take(self, event: Event, rank: int = 0) -> None:
        match event:
            case Logged(text) if text:
                log = self._origin["log"].replace(".log", f".rank{rank}.log" if rank else ".log")
                self._ledger.directory.append_log(log, scrub(text, self._secrets))
            case Described(columns) if rank == 0:
                self.boot |= columns
                self._origin |= {name: value for name, value in columns.items() if name != "ready_at"}
                if "ready_at" in columns:
                    self._was_shared()  # a neighbour that left during the boot disturbed no point
                    self._on_ready()
                    self._watcher.refresh()
            case Measured(row, requests):
                self._save("points", row | {"node_shared": self._was_shared()}, requests)
            case Graded(row, answers):
                self._save("evals", row, answers)
            case Failed("rank_died") if self._first_rank_is_done():
                pass  # the others only followed it
            case Failed():
                self.failure = self.failure or event

    def close(self, interrupted: bool = False) -> None:
        if self._work.server.url:
            return
        self.boot |= {
            "finished_at": now(),
            "status": "interrupted" if interrupted else "ok",
        } | self._outcome()
        self._ledger.record_boot(self.boot)
        self._watcher.ended(self.boot)

    def fail_the_rest(self) -> list[Row]:
        return self._fail(self._work)

    def fail_the_next(self) -> None:
        if left := self._ledger.left(self._work):
            self._fail(Work(left.server, left.points[:1], () if left.points else left.checks[:1]))

    def _fail(self, work: Work) -> list[Row]:
        rows = self._ledger.fail(work, self._origin | self._outcome())
        for row in rows:
            self._watcher.saved(row)
        return rows

    def _first_rank_is_done(self) -> bool:
        return self._last_status in ("server_died", "stalled") or not self._ledger.left(self._work)

    def _outcome(self) -> Row:
        failure = self.failure
        return {"status": failure.status, "error": scrub(failure.error, self._secrets)} if failure else {}

    def _save(self, table: str, row: Row, details: Any) -> None:
        if row.get("error"):  # a server may quote the key that it refused
            row = row | {"error": scrub(row["error"], self._secrets)}
        if details is not None and row.get("failed"):
            errors = [error and scrub(error, self._secrets) for error in details["error"].to_pylist()]
            details = details.set_column(
                details.schema.get_field_index("error"), details.field("error"), [errors]
            )
        self._watcher.saved(self._ledger.record(table, row | self._origin, details))
        self.saved += 1
        self._last_status = row["status"]
        self._ledger.publish()
