"""Takes one boot from its start to its stop, measures what the strategy wants, and saves its rows and log."""

import asyncio
import os
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Protocol

from sweep.analysis.names import Names, lengths_name
from sweep.analysis.validity import Flaw
from sweep.core.errors import Failure, RunnerBug, Status
from sweep.core.redact import scrub, secrets_in
from sweep.engines import get_engine
from sweep.evals import Question
from sweep.measure.measurer import Measurer, Result
from sweep.model import Point, Server, Timeouts, Work
from sweep.model.parts import parts_of
from sweep.node.actors import Remote
from sweep.node.process import cpu_wait
from sweep.serve.boot_phases import BootPhases
from sweep.serve.deployment import Deployment
from sweep.store.files import Row
from sweep.store.ledger import Ledger

RUNNER_LOG = "logs/runner.log"  # holds the traceback of a bug that belongs to no boot
# In bytes, so that a whole name stays within the 255 that file systems allow.
_PACKED = "The cluster had too few nodes for spread_workers, so the workers shared nodes."
_MAX_NAME_PART, _MAX_SERVER_NAME = 30, 80
PreparedEvals = Mapping[str, Sequence[Question]]  # by the eval's name
PART_LOST = (Status.RANK_DIED, Status.WORKER_DIED, Status.ROUTER_DIED)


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
        self._phases = BootPhases(get_engine(server.engine)) if server.engine else None
        self.failure: Failure | None = None
        self.saved = 0
        watcher.booting(self.boot)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._work.server.url:
            status = Status.INTERRUPTED if error else Status.OK
            self.boot |= {"finished_at": datetime.now(UTC), "status": status} | self._outcome()
            self.boot |= self._phases.columns() if self._phases else {}
            self._ledger.record_boot(self.boot)
            self._watcher.ended(self.boot)

    def left(self) -> Work | None:
        return self._ledger.left(self._work)

    def log(self, text: str, part: str) -> None:
        if text:
            self._ledger.directory.append_log(self._log_of(part), scrub(text, self._secrets))
        if self._phases:
            self._phases.read(text, part)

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
        if is_point and row.get("packed"):
            row["warnings"] = [*(row.get("warnings") or ()), _PACKED]
        if row.get("error"):  # a server may quote the key that it refused
            row["error"] = scrub(row["error"], self._secrets)
        if row.get("warnings"):
            row["warnings"] = [scrub(warning, self._secrets) for warning in row["warnings"]]
        if details is not None and row.get("failed"):
            errors = [error and scrub(error, self._secrets) for error in details["error"].to_pylist()]
            index = details.schema.get_field_index("error")
            details = details.set_column(index, details.field("error"), [errors])
        if result.harness_log:
            row |= self._save_harness_log(row, result.harness_log)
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

    def _save_harness_log(self, row: Row, text: str) -> Row:
        """It is the row's own `log` too, if the harness is at fault or there is no server's log."""
        name = f"logs/{_plain(row['eval'])}_{row['check_id']}_{row['boot_id'].rpartition('-')[2]}.log"
        self._ledger.directory.append_log(name, scrub(text, self._secrets))
        says_most = row["status"] == Status.CLIENT_DIED or not row.get("log")
        return {"harness_log": name} | ({"log": name} if says_most else {})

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


async def measure_on(
    deployment: Deployment, recorder: Recorder, prepared: PreparedEvals, timeouts: Timeouts
) -> None:
    """A failure of the deployment is left in the recorder. Nothing of the deployment runs on return."""
    async with deployment:
        try:
            await _measure_all(deployment, recorder, prepared, timeouts)
        except Failure as failure:
            recorder.fail(failure)


async def _measure_all(
    deployment: Deployment, recorder: Recorder, prepared: PreparedEvals, timeouts: Timeouts
) -> None:
    actor, work = deployment.actor, recorder.left()
    measurer = await actor.create(Measurer, await deployment.start(recorder), timeouts, actor.environ)
    prompts = asyncio.create_task(measurer.call(Measurer.prepare, work.points if work else ()))
    try:
        context = await deployment.while_up(deployment.ready())
        await prompts
    finally:
        prompts.cancel()
        await asyncio.gather(prompts, return_exceptions=True)
    while work := recorder.left():
        result = await deployment.while_up(_measure_next(deployment, measurer, work, prepared, context))
        recorder.save(result)
        is_lost = result.row["status"] in (Status.SERVER_DIED, Status.STALLED, *PART_LOST)
        if deployment.can_restart and (is_lost or result.needs_fresh_boot):
            return  # a fresh boot serves the rest


async def _measure_next(
    deployment: Deployment,
    measurer: Remote[Measurer],
    work: Work,
    prepared: PreparedEvals,
    context: int | None,
) -> Result:
    try:
        if work.points:
            result = await _measure_point(deployment, measurer, work.points[0], context)
        else:
            planned = work.evals[0]
            result = await measurer.call(Measurer.evaluate, planned, prepared[planned.eval.name], context)
    except Failure as failure:
        if not deployment.can_restart or failure.status in (Status.NODE_LOST, Status.RUNNER_ERROR):
            raise
        # The test request failed. Our own server has just said that it is ready, so it cannot be absent.
        status = Status.PROBE_FAILED if failure.status == Status.UNREACHABLE else failure.status
        raise await deployment.diagnose() or Failure(status, failure.message) from None
    troubled = result.row.get("failed") or result.row["status"] not in (Status.OK, Status.CHECK_FAILED)
    if troubled and (death := await deployment.diagnose()):
        return replace(result, row=result.row | {"status": death.status, "error": death.message})
    if result.row.get("profiled") and result.row["status"] == Status.OK:
        if traces := await deployment.traces():
            return replace(result, traces=traces)
        outcome = {
            "status": Status.PROFILE_FAILED,
            "error": "The profiler wrote no trace. See the server's log.",
        }
        return replace(result, row=result.row | outcome)
    return result


async def _measure_point(
    deployment: Deployment, measurer: Remote[Measurer], point: Point, context: int | None
) -> Result:
    """Also finds whether other programs kept the server from its CPUs, on any of its nodes."""
    before = await deployment.read_cpus()
    result = await measurer.call(Measurer.measure, point, context)
    waits = list(filter(None, map(cpu_wait, before, await deployment.read_cpus())))
    if not waits:
        return result
    # An engine's own client has ended by now, so its core would pass for another program's.
    unseen_cores = 0 if point.load.loadgen == "builtin" else 1
    waits = [wait._replace(other_cores=wait.other_cores - unseen_cores) for wait in waits]
    flaws = list(result.flaws)
    if starved := max((wait for wait in waits if wait.is_starved), default=None):
        reason = (
            f"The server waited for a CPU {starved.share:.0%} of the time, while other programs used "
            f"{starved.other_cores:.1f} of its cores."
        )
        flaws.append(Flaw(reason, may_pass=True))
    return replace(result, row=result.row | {"cpu_wait_fraction": max(waits).share}, flaws=flaws)
