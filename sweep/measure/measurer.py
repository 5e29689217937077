"""Measures points and evals on a running deployment. This code runs on the deployment's node."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import pyarrow as pa

from sweep.analysis.kv_cache import queued_in
from sweep.analysis.validity import Flaw
from sweep.columns.schema import ANSWERS
from sweep.core.errors import Failure, Status
from sweep.core.redact import HIDDEN, hide_argv
from sweep.core.target import Target
from sweep.core.tokenizer import Tokenizer
from sweep.evals import Question
from sweep.evals.client import EvalClient
from sweep.load.clients import Clients, raise_file_limit
from sweep.load.judge import outcome, reply_warnings, without_buffered_metrics, wrong_lengths
from sweep.measure.engine_client import EngineClient, client_runner
from sweep.measure.harness import Installation, is_harness
from sweep.measure.prompt_cache import PromptCache
from sweep.measure.roofline import roofline_columns
from sweep.measure.workers import Sampler, Workers
from sweep.model import Load, PlannedEval, Point, Server, Timeouts
from sweep.node.gpus import GpuErrors, describe_gpus
from sweep.serve.control import CacheReset
from sweep.serve.deployment import Front
from sweep.serve.telemetry import GpuWindow, counter_metrics
from sweep.workloads.base import workload_of
from sweep.workloads.sender import Measurement, Sender


@dataclass(frozen=True)
class Result:
    row: dict[str, Any]
    details: pa.Table | None = None  # a point's requests, or an eval's answers
    needs_fresh_boot: bool = False  # the server's cache cannot be emptied for the next point
    samples: pa.Table | None = None
    traces: Mapping[str, bytes] = field(default_factory=dict)  # a profiler's files, by name
    flaws: Sequence[Flaw] = ()  # what spoiled a point's figures
    harness_log: str = ""


class _Prepared(NamedTuple):
    load: Load  # the point's own, with this measurement's salt and client processes
    sender: Sender | Failure


class Measurer(ExitStack):
    """It keeps what the points of one boot share: client processes, and prompts that were made early."""

    def __init__(self, front: Front, timeouts: Timeouts, environ: Mapping[str, str]) -> None:
        super().__init__()
        self._front, self._target, self._timeouts = front, front.target, timeouts
        self._environ = environ
        self._workers, folder = self.enter_context(Workers(front)), front.staged.tokenizer
        self._tokenizer = Tokenizer.from_folder(folder) if folder else Tokenizer.toy()
        self._clients = self.enter_context(Clients(timeouts.stall_s))
        self._run_client = client_runner(front.staged.installed, front.client_launch, environ)
        self._cache = PromptCache(self._tokenizer, self._hits_of if front.engine else None)
        self._prepared: dict[str, _Prepared] = {}
        self._client_processes: dict[str, int] = {}  # for the points whose client could not keep up
        self._tested_forms: set[object] = set()

    def prepare(self, points: Sequence[Point]) -> None:
        """Makes the points' prompts, which is best done while the server boots."""
        with _pinned(self._front.client_launch.cpus):
            self._prepared |= {point.id: self._prepare(point) for point in points}

    def measure(self, point: Point, context: int | None) -> Result:
        """A fault of the point ends up in its row. Failure is raised if no point could work."""
        row: dict[str, Any] = point.columns() | {"started_at": datetime.now(UTC)}
        sampler = self._workers.sampler(point)
        with _pinned(self._front.client_launch.cpus), GpuErrors(self._front.gpu_ids) as gpu_errors:
            load, sender = self._take_prepared(point)
            if isinstance(sender, Failure):
                result = _failed(sender)
            else:
                with closing(sender):
                    self._test_once(load, sender)
                    try:
                        result = self._run(point, load, sender, context, sampler)
                    except Failure as failure:
                        result = _failed(failure)
        row |= result.row | {"prompt_salt": load.settings.salt} | gpu_errors.columns
        row["warnings"] = [*row.get("warnings", ()), *gpu_errors.warnings]
        if row.get("client_saturated"):
            self._client_processes[point.id] = 2 * row["client_processes"]
        flaws = list(result.flaws)
        if gpu_errors.had_a_fault and result.details is not None:
            flaws.append(Flaw("A GPU had a fault during this point.", may_pass=True))
        row["queued_for_kv"] = queued_in(sampler.rows)
        return replace(result, row=row, samples=sampler.table(), flaws=flaws)

    def evaluate(self, planned: PlannedEval, questions: Sequence[Question], context: int | None) -> Result:
        row = planned.columns() | {"started_at": datetime.now(UTC)}
        raise_file_limit(0)
        client = EvalClient(
            self._target, context, self._timeouts.stall_s, self._front.engine, self._tokenizer
        )
        with _pinned(self._front.client_launch.cpus):
            if is_harness(planned.eval):
                harness = Installation(planned.eval, self._environ)
                grade, log = harness.grade(client, self._front.staged.tokenizer)
            else:
                grade, log = planned.eval.grade(questions, client), ""
        row |= grade.columns | {
            "finished_at": datetime.now(UTC),
            "eval_command": eval_command(planned, self._target),
        }
        return Result(row, pa.Table.from_pylist(grade.answers, ANSWERS), harness_log=log)

    def _take_prepared(self, point: Point) -> _Prepared:
        """Since it was prepared, the cache may have turned out to keep its prompts."""
        prepared = self._prepared.pop(point.id, None)
        if prepared is None or (self._cache.needs_salt(point) and not prepared.load.settings.prompt_salt):
            return self._prepare(point)
        return prepared

    def _prepare(self, point: Point) -> _Prepared:
        load = self._cache.salted(point)
        if point.id in self._client_processes and not load.settings.client_processes:
            cores = len(os.sched_getaffinity(0))
            load = load.with_settings(client_processes=min(self._client_processes[point.id], cores))
        try:
            return _Prepared(load, self._sender(replace(point, load=load)))
        except Failure as failure:
            return _Prepared(load, failure)

    def _sender(self, point: Point) -> Sender:
        raise_file_limit(point.load.concurrency or 0)
        if point.load.loadgen != "builtin":
            dialect, stall_s = self._front.staged.dialect, self._timeouts.stall_s
            return EngineClient(point, self._tokenizer, self._run_client, stall_s, dialect)
        sender = workload_of(point.load).sender(point, self._target.model, self._tokenizer, self._clients)
        return self.enter_context(closing(sender))

    def _target_of(self, load: Load) -> Target:
        return self._target.with_headers(load.settings.sent_headers)

    def _test_once(self, load: Load, sender: Sender) -> None:
        form = (load.settings.api, load.settings.prompt_format, load.settings.templated)
        if form not in self._tested_forms:
            sender.send_test_request(self._target_of(load))
            self._tested_forms.add(form)

    def _run(self, point: Point, load: Load, sender: Sender, context: int | None, sampler: Sampler) -> Result:
        """Warms up, empties the cache, sends the timed requests, and judges them."""
        target, workers = self._target_of(load), self._workers
        sender.warm_up(target)
        reset = self._reset_cache(point) if point.server.prefix_cache else None
        sender.prime(target)

        # One node's share of the energy of a server that spans several would be a wrong figure.
        gpus = GpuWindow(self._front.gpu_ids if point.server.nodes == 1 else ())
        profiler = workers.profiler(point, self._timeouts.stall_s)
        before, started = workers.read(), datetime.now(UTC)
        measured = sender.measure(target, context, _together(sampler, profiler, gpus))
        finished, after = datetime.now(UTC), workers.read()

        requests, row = measured.requests, _judged(measured, load)
        row |= {"started_at": started, "finished_at": finished, "cache_reset": reset and str(reset)}
        hits = 0.0
        if load.loadgen == "builtin":  # an engine's client also warms up between the readings
            counted, doubts = workers.counted(before, after, requests, row.get("max_concurrent_requests", 0))
            row |= counted | gpus.metrics(row.get("total_output_tokens"), measured.span)
            row |= {"load_command": load_command(point, target), "warnings": row["warnings"] + doubts}
            hits = _cache_hits(point, counted, measured)
        estimates = workers.estimates(before, after) if "server_output_tokens" in row else {}
        gpu_name = describe_gpus(self._front.gpu_ids)["gpu_name"]
        row |= roofline_columns(point.server, row, requests, gpu_name, estimates)
        if profiler.problem:
            row |= {"status": Status.PROFILE_FAILED, "error": profiler.problem}
        flaws = [
            *measured.flaws,
            *wrong_lengths(requests, load, self._tokenizer),
            *self._cache.flaws(point, load, requests, reset is None or reset.ok, hits),
        ]
        keeps_prompts = reset is not None and self._reset_leaves_prompts(point, sender)
        return Result(workers.judged(row, before, after), requests, keeps_prompts, flaws=flaws)

    def _reset_cache(self, point: Point) -> CacheReset:
        return self._workers.reset_caches(point.server, self._timeouts.flush_s)

    def _reset_leaves_prompts(self, point: Point, sender: Sender) -> bool:
        """An engine may report a reset and still keep its offloaded KV, so this looks for what is left."""
        openings = sender.openings()
        if not openings or point.server.shares_its_cache:  # a fresh boot would not empty that
            return False
        before = self._workers.totals(self._workers.read())
        for opening in openings:
            if not self._reset_cache(point).ok:
                return True
            [sent] = self._clients.send(self._target_of(point.load), opening)[0].sent
            if sent.reply.cached_tokens and _replies_show_hits(point):
                return True
        after = self._workers.totals(self._workers.read())
        return any(after[name] != before.get(name, 0) for name in after if name.endswith("cached_tokens"))

    def _hits_of(self, point: Point) -> float | None:
        """Sends a point, and returns its cache hits. They are None if it failed or nothing counts them."""
        before = self._workers.totals(self._workers.read())
        with suppress(Failure), closing(self._sender(point)) as sender:
            sent = sender.measure(self._target_of(point.load), None, nullcontext())
            after = self._workers.totals(self._workers.read())
            if sent.metrics["completed"]:
                counted = counter_metrics(before, after).get("prefix_cache_hit_tokens", 0)
                return sent.cached_tokens or (counted if "input_tokens" in after else None)
        return None


def _failed(failure: Failure) -> Result:
    return Result({"finished_at": datetime.now(UTC), "status": failure.status, "error": failure.message})


def _judged(measured: Measurement, load: Load) -> dict[str, Any]:
    """The metrics that can be trusted, with the point's status and warnings."""
    requests, goodput = measured.requests, load.settings.goodput
    row, buffering = without_buffered_metrics(measured.metrics, requests, goodput, measured.several_replies)
    warnings = [*reply_warnings(row, requests, load), *measured.warnings, *buffering]
    return row | outcome(row, requests, load) | {"warnings": warnings}


def _cache_hits(point: Point, counted: Mapping[str, float], measured: Measurement) -> float:
    """The prompt tokens that the server found in its cache, by its counters or else by its replies."""
    if counted.get("preemptions"):  # a preempted request may find its own blocks again
        return 0
    reported = measured.cached_tokens if _replies_show_hits(point) else 0
    return counted.get("prefix_cache_hit_tokens") or reported


def _replies_show_hits(point: Point) -> bool:
    """A decode worker reports the KV that it received as cached."""
    return point.server.role != "decode"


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


def load_command(point: Point, target: Target) -> list[str]:
    """The command that repeats this load by hand, against a server that is up."""
    load, server = point.load, point.server
    counts = {
        "concurrency": load.concurrency,
        "request_rate": load.request_rate,
        "num_requests": load.planned_requests,
        "warmup_requests": load.warmup_requests,
        "gpus": server.gpus or None,
    }
    given = [f"{name}={value}" for name, value in counts.items() if value is not None]
    tokenizer = [f"tokenizer={server.tokenizer}"] if server.tokenizer else []
    return [*_endpoint(server, target), *tokenizer, *point.load_overrides, *given]


def eval_command(planned: PlannedEval, target: Target) -> list[str]:
    headers = hide_argv([f"load.headers.{name}={text}" for name, text in target.own_headers])
    return [*_endpoint(planned.server, target), "checks_only=true", *planned.eval.overrides(), *headers]


def _endpoint(server: Server, target: Target) -> list[str]:
    key = [f"api_key={HIDDEN}"] if target.api_key else []
    if server.api_key_env:
        key = [f"api_key_env={server.api_key_env}"]
    model = [f"model={server.served_name}"] if server.url and server.served_name else []
    # A folder for each server, or one arm's command would resume from the other's rows.
    results = f"results_dir=results/by_hand/{server.id}"
    return ["python", "-m", "sweep", "+exp=endpoint", f"url={target.url}", *key, *model, results]
