"""Measures points and evals on a running deployment. This code runs on the deployment's node."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from sweep.errors import Failure
from sweep.evals.grade import run_eval
from sweep.evals.prepared import PreparedEval
from sweep.load.buffering import without_buffered_metrics
from sweep.load.builtin import PreparedLoad
from sweep.load.clients import Clients, raise_file_limit
from sweep.load.engine_clients import EngineClient
from sweep.load.judge import judge
from sweep.load.sessions.prepared import PreparedSessions
from sweep.measure.client_runner import client_runner
from sweep.measure.commands import eval_command, load_command
from sweep.measure.counters import cache_warnings, checked_counters
from sweep.measure.sampler import Sampler
from sweep.measure.workers import Workers
from sweep.plan.values import PlannedEval, Point, Timeouts
from sweep.serve.deployment import Front
from sweep.serve.gpu_health import GpuErrors
from sweep.serve.telemetry import GpuWindow
from sweep.status import Status
from sweep.store.schema import ANSWERS
from sweep.tokenizer import Tokenizer


@dataclass(frozen=True)
class Result:
    row: dict[str, Any]
    details: pa.Table | None = None  # a point's requests, or an eval's answers
    needs_fresh_boot: bool = False  # the server's cache cannot be emptied for the next point
    samples: pa.Table | None = None
    traces: Mapping[str, bytes] = field(default_factory=dict)  # a profiler's files, by name


class Measurer(ExitStack):
    """It keeps what the points of one boot share: client processes, and prompts that were made early."""

    def __init__(self, front: Front, timeouts: Timeouts, environ: Mapping[str, str]) -> None:
        super().__init__()
        self._front, self._target, self._timeouts = front, front.target, timeouts
        self._workers, folder = self.enter_context(Workers(front)), front.staged.tokenizer
        self._tokenizer = Tokenizer.from_folder(folder) if folder else Tokenizer.toy()
        self._clients = self.enter_context(Clients(timeouts.stall_s))
        self._run_client = client_runner(front.staged.installed, front.client_launch, environ)
        self._prepared: dict[str, PreparedLoad | EngineClient | Failure] = {}
        self._tested: set[object] = set()

    def prepare(self, points: Sequence[Point]) -> None:
        """Makes the points' prompts, which is best done while the server boots."""
        with _pinned(self._front.client_launch.cpus):
            self._prepared |= {point.id: self._prepare(point) for point in points}

    def measure(self, point: Point, context: int | None) -> Result:
        """A fault of the point ends up in its row. Failure is raised if no point could work."""
        row: dict[str, Any] = point.columns() | {"started_at": datetime.now(UTC)}
        requests, is_stuck, sampler = None, False, self._workers.sampler(point)
        with _pinned(self._front.client_launch.cpus), GpuErrors(self._front.gpu_ids) as gpu_errors:
            prepared = self._prepared.pop(point.id, None) or self._prepare(point)
            kind = (point.load.api, point.load.prompt_format, point.load.chat_template)
            if isinstance(prepared, PreparedLoad) and kind not in self._tested:
                prepared.send_test_request(self._target.with_headers(point.load.headers))
                self._tested.add(kind)
            try:
                if isinstance(prepared, Failure):
                    raise prepared
                with closing(prepared):
                    columns, requests = self._timed(point, prepared, context, sampler)
                    if isinstance(prepared, PreparedSessions) and point.server.prefix_cache:
                        is_stuck = not self._reset_empties_the_cache(point, prepared)
            except Failure as failure:
                columns = {"status": failure.status, "error": failure.message}
        row |= {"finished_at": datetime.now(UTC)} | columns | gpu_errors.columns
        row["warnings"] = [*row.get("warnings", ()), *gpu_errors.warnings]
        return Result(row, requests, is_stuck, sampler.table())

    def evaluate(self, planned: PlannedEval, prepared: PreparedEval, context: int | None) -> Result:
        row = planned.columns() | {"started_at": datetime.now(UTC)}
        raise_file_limit(0)
        with _pinned(self._front.client_launch.cpus):
            grade = run_eval(prepared, self._target, context, self._timeouts.stall_s)
        row |= grade.columns | {
            "finished_at": datetime.now(UTC),
            "eval_command": eval_command(planned, self._target),
        }
        return Result(row, pa.Table.from_pylist(grade.answers, ANSWERS))

    def _prepare(self, point: Point) -> PreparedLoad | EngineClient | Failure:
        try:
            raise_file_limit(point.load.concurrency or 0)
            if point.load.loadgen != "builtin":
                dialect, stall_s = self._front.staged.dialect, self._timeouts.stall_s
                return EngineClient(point, self._tokenizer, self._run_client, stall_s, dialect)
            kind = PreparedSessions if point.load.plays_sessions else PreparedLoad
            return self.enter_context(
                closing(kind(point, self._target.model, self._tokenizer, self._clients))
            )
        except Failure as failure:
            return failure

    def _timed(
        self, point: Point, prepared: PreparedLoad | EngineClient, context: int | None, sampler: Sampler
    ) -> tuple[dict[str, Any], pa.Table]:
        target, workers = self._target.with_headers(point.load.headers), self._workers
        prepared.warm_up(target)
        reset = self._reset_cache(point) if point.server.prefix_cache else None
        if isinstance(prepared, PreparedLoad):
            prepared.prime(target)
        # One node's share of the energy of a server that spans several would be a wrong figure.
        window = GpuWindow(self._front.gpu_ids if point.server.nodes == 1 else ())
        before, started = workers.read(), datetime.now(UTC)
        profiler = workers.profiler(point, self._timeouts.stall_s)
        measurement = prepared.measure(target, context, _together(sampler, profiler, window))
        requests, load = measurement.requests, point.load
        columns, warnings = without_buffered_metrics(measurement.metrics, requests, dict(load.goodput))
        columns |= {"started_at": started, "finished_at": datetime.now(UTC), "cache_reset": reset}
        after = workers.read()
        if isinstance(prepared, PreparedLoad):  # an engine's client also warms up inside this window
            in_flight = columns.get("max_concurrent_requests", 0)
            counted, doubts = checked_counters(
                workers.totals(before), workers.totals(after), requests, in_flight
            )
            warnings += doubts
            if not counted.get("preemptions"):  # a preempted request may find its own blocks again
                # A decode worker reports the KV that it received as cached.
                reported = 0 if point.server.role == "decode" else measurement.cached_tokens
                hits = counted.get("prefix_cache_hit_tokens") or reported
                warnings += cache_warnings(hits, requests, load, self._tokenizer)
            columns |= counted | window.metrics(columns.get("total_output_tokens"), measurement.span)
            columns["load_command"] = load_command(point, target)
        columns |= judge(columns, requests, load)
        columns["warnings"] += warnings
        if profiler.problem:
            columns |= {"status": Status.PROFILE_FAILED, "error": profiler.problem}
        if reset and not reset.startswith("ok"):
            columns["warnings"].append(f"The prefix cache was not reset before this point ({reset}).")
        if point.server.url and point.load.file and point.load.file.kind == "prompts":
            columns["warnings"].append(
                "An endpoint's prefix cache is not reset, so it may have held the file's prompts already."
            )
        return workers.judged(columns, before, after), requests

    def _reset_cache(self, point: Point) -> str:
        return self._workers.reset_caches(point.server, self._timeouts.flush_s)

    def _reset_empties_the_cache(self, point: Point, played: PreparedSessions) -> bool:
        """An engine may report a reset and still keep its offloaded KV, so this looks for what is left."""
        before = self._workers.totals(self._workers.read())
        for _ in played.repeat_openings(self._target.with_headers(point.load.headers)):
            if not self._reset_cache(point).startswith("ok"):
                return False
        after = self._workers.totals(self._workers.read())
        return all(after[name] == before.get(name, 0) for name in after if name.endswith("cached_tokens"))


@contextmanager
def _together(*observers: AbstractContextManager[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for observer in observers:
            stack.enter_context(observer)
        yield


@contextmanager
def _pinned(cpus: Sequence[int]) -> Iterator[None]:
    """Keeps this thread, and the client processes that it starts, off the server's CPUs."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
