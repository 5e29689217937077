"""Measures points and evals on a running deployment. This code runs on the deployment's node."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from sweep.analysis.validity import Flaw
from sweep.columns.schema import ANSWERS
from sweep.core.errors import Failure
from sweep.core.status import Status
from sweep.core.tokenizer import Tokenizer
from sweep.evals import Question
from sweep.evals.client import EvalClient
from sweep.load.buffering import without_buffered_metrics
from sweep.load.builtin import Measurement, PreparedLoad
from sweep.load.clients import Clients, raise_file_limit
from sweep.load.engine_clients import EngineClient
from sweep.load.judge import judge, wrong_lengths
from sweep.load.sessions.prepared import PreparedSessions
from sweep.load.steady import burst_columns, overload_column
from sweep.measure.client_runner import client_runner
from sweep.measure.commands import eval_command, load_command
from sweep.measure.counters import checked_counters
from sweep.measure.prompt_cache import (
    PromptHistory,
    cache_salt_works,
    cached_prompts,
    stored_salt,
    with_new_salt,
)
from sweep.measure.sampler import Sampler
from sweep.measure.workers import Workers
from sweep.model import Load, PlannedEval, Point, Timeouts
from sweep.node.gpu_health import GpuErrors
from sweep.serve.deployment import Front
from sweep.serve.telemetry import GpuWindow, counter_metrics


@dataclass(frozen=True)
class Result:
    row: dict[str, Any]
    details: pa.Table | None = None  # a point's requests, or an eval's answers
    needs_fresh_boot: bool = False  # the server's cache cannot be emptied for the next point
    samples: pa.Table | None = None
    traces: Mapping[str, bytes] = field(default_factory=dict)  # a profiler's files, by name
    flaws: Sequence[Flaw] = ()  # what spoiled a point's figures


class _Prepared(NamedTuple):
    load: Load  # the point's own, with this measurement's salt and client processes
    sender: PreparedLoad | EngineClient | Failure


class Measurer(ExitStack):
    """It keeps what the points of one boot share: client processes, and prompts that were made early."""

    def __init__(self, front: Front, timeouts: Timeouts, environ: Mapping[str, str]) -> None:
        super().__init__()
        self._front, self._target, self._timeouts = front, front.target, timeouts
        self._workers, folder = self.enter_context(Workers(front)), front.staged.tokenizer
        self._tokenizer = Tokenizer.from_folder(folder) if folder else Tokenizer.toy()
        self._clients = self.enter_context(Clients(timeouts.stall_s))
        self._run_client = client_runner(front.staged.installed, front.client_launch, environ)
        self._prepared: dict[str, _Prepared] = {}
        self._history = PromptHistory()
        self._salt_works: bool | None = None
        self._client_processes: dict[str, int] = {}  # for the points whose client could not keep up
        self._tested: set[object] = set()

    def prepare(self, points: Sequence[Point]) -> None:
        """Makes the points' prompts, which is best done while the server boots."""
        with _pinned(self._front.client_launch.cpus):
            self._prepared |= {point.id: self._prepare(point) for point in points}

    def measure(self, point: Point, context: int | None) -> Result:
        """A fault of the point ends up in its row. Failure is raised if no point could work."""
        row: dict[str, Any] = point.columns() | {"started_at": datetime.now(UTC)}
        measured, is_stuck, sampler = None, False, self._workers.sampler(point)
        with _pinned(self._front.client_launch.cpus), GpuErrors(self._front.gpu_ids) as gpu_errors:
            prepared = self._prepared.pop(point.id, None)
            if prepared is None or (self._history.needs_salt(point) and not prepared.load.prompt_salt):
                prepared = self._prepare(point)
            load, sender = prepared
            kind = (load.api, load.prompt_format, load.chat_template)
            if isinstance(sender, PreparedLoad) and kind not in self._tested:
                sender.send_test_request(self._target.with_headers(load.headers))
                self._tested.add(kind)
            try:
                if isinstance(sender, Failure):
                    raise sender
                with closing(sender):
                    measured = self._timed(point, load, sender, context, sampler)
                    if isinstance(sender, PreparedSessions) and point.server.prefix_cache:
                        is_stuck = not self._reset_empties_the_cache(point, sender)
                row |= measured.metrics
            except Failure as failure:
                row |= {"finished_at": datetime.now(UTC), "status": failure.status, "error": failure.message}
        row |= {"prompt_salt": stored_salt(load)} | gpu_errors.columns
        row["warnings"] = [*row.get("warnings", ()), *gpu_errors.warnings]
        if row.get("client_saturated"):
            self._client_processes[point.id] = 2 * row["client_processes"]
        if measured is None:
            return Result(row, samples=sampler.table())
        flaws = list(measured.flaws)
        if gpu_errors.had_a_fault:
            flaws.append(Flaw("A GPU had a fault during this point.", may_pass=True))
        return Result(row, measured.requests, is_stuck, sampler.table(), flaws=flaws)

    def evaluate(self, planned: PlannedEval, questions: Sequence[Question], context: int | None) -> Result:
        row = planned.columns() | {"started_at": datetime.now(UTC)}
        raise_file_limit(0)
        with _pinned(self._front.client_launch.cpus):
            grade = planned.eval.grade(questions, EvalClient(self._target, context, self._timeouts.stall_s))
        row |= grade.columns | {
            "finished_at": datetime.now(UTC),
            "eval_command": eval_command(planned, self._target),
        }
        return Result(row, pa.Table.from_pylist(grade.answers, ANSWERS))

    def _prepare(self, point: Point) -> _Prepared:
        load = point.load
        if self._history.needs_salt(point):
            load = with_new_salt(load)
        if stored_salt(load) and load.file and load.file.kind != "trace":
            load = replace(load, sends_cache_salt=self._obeys_cache_salt(point))
        if point.id in self._client_processes and not load.client_processes:
            cores = len(os.sched_getaffinity(0))
            load = replace(load, client_processes=min(self._client_processes[point.id], cores))
        try:
            return _Prepared(load, self._sender(replace(point, load=load)))
        except Failure as failure:
            return _Prepared(load, failure)

    def _sender(self, point: Point) -> PreparedLoad | EngineClient:
        raise_file_limit(point.load.concurrency or 0)
        if point.load.loadgen != "builtin":
            dialect, stall_s = self._front.staged.dialect, self._timeouts.stall_s
            return EngineClient(point, self._tokenizer, self._run_client, stall_s, dialect)
        kind = PreparedSessions if point.load.plays_sessions else PreparedLoad
        return self.enter_context(closing(kind(point, self._target.model, self._tokenizer, self._clients)))

    def _obeys_cache_salt(self, point: Point) -> bool:
        """An older engine or a gateway may drop the field without a word, so it is tried, once."""
        if self._salt_works is None:
            is_known = bool(point.server.url and self._front.engine)
            self._salt_works = is_known and cache_salt_works(point.load, partial(self._hits, point))
        return self._salt_works

    def _hits(self, point: Point, load: Load) -> float | None:
        """Sends a load, and returns its cache hits. They are None if it failed or nothing counts them."""
        before = self._workers.totals(self._workers.read())
        with suppress(Failure), closing(self._sender(replace(point, load=load))) as sender:
            sent = sender.measure(self._target.with_headers(load.headers), None, nullcontext())
            after = self._workers.totals(self._workers.read())
            if sent.metrics["completed"]:
                counted = counter_metrics(before, after).get("prefix_cache_hit_tokens", 0)
                return sent.cached_tokens or (counted if "input_tokens" in after else None)
        return None

    def _timed(
        self,
        point: Point,
        load: Load,
        sender: PreparedLoad | EngineClient,
        context: int | None,
        sampler: Sampler,
    ) -> Measurement:
        target, workers = self._target.with_headers(load.headers), self._workers
        sender.warm_up(target)
        reset = self._reset_cache(point) if point.server.prefix_cache else None
        if isinstance(sender, PreparedLoad):
            sender.prime(target)
        # One node's share of the energy of a server that spans several would be a wrong figure.
        window = GpuWindow(self._front.gpu_ids if point.server.nodes == 1 else ())
        before, started = workers.read(), datetime.now(UTC)
        profiler = workers.profiler(point, self._timeouts.stall_s)
        measurement = sender.measure(target, context, _together(sampler, profiler, window))
        finished, after = datetime.now(UTC), workers.read()
        requests = measurement.requests
        metrics = overload_column(requests, load) | burst_columns(requests, load) | measurement.metrics
        several_replies = metrics.pop("several_replies", False)
        columns, warnings = without_buffered_metrics(metrics, requests, dict(load.goodput), several_replies)
        columns |= {"started_at": started, "finished_at": finished, "cache_reset": reset}
        hits = 0.0
        if isinstance(sender, PreparedLoad):  # an engine's client also warms up inside this window
            in_flight = columns.get("max_concurrent_requests", 0)
            counted, doubts = checked_counters(
                workers.totals(before), workers.totals(after), requests, in_flight
            )
            warnings += doubts
            if not counted.get("preemptions"):  # a preempted request may find its own blocks again
                # A decode worker reports the KV that it received as cached.
                reported = 0 if point.server.role == "decode" else measurement.cached_tokens
                hits = counted.get("prefix_cache_hit_tokens") or reported
            columns |= counted | window.metrics(columns.get("total_output_tokens"), measurement.span)
            columns["load_command"] = load_command(point, target)
        columns |= judge(columns, requests, load)
        columns["warnings"] += warnings
        if profiler.problem:
            columns |= {"status": Status.PROFILE_FAILED, "error": profiler.problem}
        was_reset = reset is None or reset.startswith("ok")
        can_count = self._tokenizer.is_exact and (self._tokenizer.has_template or not load.chat_template)
        flaws = wrong_lengths(requests, load, can_count)
        flaws += self._cache_flaws(point, load, requests, was_reset, hits)
        return Measurement(workers.judged(columns, before, after), requests, measurement.flaws + flaws)

    def _cache_flaws(
        self, point: Point, load: Load, requests: pa.Table, was_reset: bool, hits: float
    ) -> list[Flaw]:
        """Hits that a server reports on prompts that we know to be new are its own affair."""
        are_new = load.prompt_salt != point.load.prompt_salt or not self._history.may_hold(point)
        if are_new:
            flaws = []
        elif was_reset:
            flaws = cached_prompts(hits, requests, load, self._tokenizer)
        else:
            flaws = [
                Flaw("The prefix cache could not be reset, and may have held these prompts.", may_pass=True)
            ]
        self._history.add(point)
        self._history.can_be_emptied &= was_reset and not flaws
        return flaws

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
