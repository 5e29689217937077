"""The steps of one point with the built-in load generator: prepare, test, warm up and measure."""

import tempfile
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from sweep.analysis.validity import Flaw
from sweep.core.errors import Failure
from sweep.core.status import Status
from sweep.core.target import Target
from sweep.core.tokenizer import Tokenizer
from sweep.load.client_health import client_columns
from sweep.load.clients import Clients, processes_for
from sweep.load.judge import PROMPT_SLACK_TOKENS
from sweep.load.records import ClientReport, request_table
from sweep.load.sources.request_list import RequestList
from sweep.load.sources.spool import Spool
from sweep.load.steady import RAN_OUT, counted_metrics, steady_metrics, unsettled
from sweep.load.summary import summarize
from sweep.load.supervisor import Supervisor
from sweep.load.supply import Supply, writing_prompts
from sweep.load.workloads import RequestMaker
from sweep.model import Point


@dataclass(frozen=True)
class Measurement:
    metrics: dict[str, Any]  # also `warnings`, `several_replies`, and a `status` with its `error`
    requests: pa.Table
    flaws: list[Flaw] = field(default_factory=list)
    cached_tokens: int = 0  # the prefix cache hits that the replies themselves reported
    span: tuple[float, float] | None = None  # the monotonic times of a steady point's window


class PreparedLoad:
    """A point whose requests are ready to send. Encoding them is slow, so make it while the server boots."""

    def __init__(self, point: Point, model: str, tokenizer: Tokenizer, clients: Clients) -> None:
        self._point, self._tokenizer, self._clients = point, tokenizer, clients
        load = self._load = point.load
        self._processes = processes_for(load)
        clients.start(self._processes, attended=load.open_ended)
        maker = RequestMaker(load, point.server.repeat, tokenizer)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives until close()
        self._timed: Spool | Supply
        with writing_prompts():
            self._test = Spool(self._file, [maker.test_request()], load, model)
            self._warmups = Spool(self._file, maker.warmups(), load, model)
            if load.open_ended:
                self._timed = Supply(self._file, load, point.server.repeat, model, tokenizer)
            else:
                self._timed = Spool(self._file, maker.timed(), load, model, maker.due_times_s())

    def close(self) -> None:
        self._file.close()

    def send_test_request(self, target: Target) -> None:
        """Sends the test request, and raises Failure if it shows a fault that would spoil every point.

        Any other fault, such as HTTP 500, is left for the point to count among its own requests.
        """
        [sent] = self._clients.send(target, RequestList(self._test, 1))[0].sent
        reply, intended = sent.reply, sent.request.input_tokens
        if reply.status in (Status.UNREACHABLE, Status.STALLED):
            raise Failure(Status(reply.status), f"The test request failed. {reply.error}")
        if reply.status.startswith("http_4") and reply.status != "http_429":
            raise Failure(Status.PROBE_FAILED, f"The server refused the test request. {reply.error}")
        allowed = max(self._load.max_prompt_error * intended, PROMPT_SLACK_TOKENS)
        if intended and reply.input_tokens and abs(reply.input_tokens - intended) > allowed:
            raise Failure(
                Status.PROBE_FAILED,
                f"The server counted {reply.input_tokens} prompt tokens where {intended} were intended. "
                "Check that the tokenizer is the server's own, or send token ids with prompt_format=ids.",
            )

    def warm_up(self, target: Target) -> None:
        for report in self._send(target, self._warmups) if self._warmups.requests else ():
            for sent in report.sent:
                if sent.reply.status == Status.STALLED:
                    raise Failure(Status.STALLED, f"A warm-up request failed. {sent.reply.error}")

    def prime(self, target: Target) -> None:
        """Follows the reset of the prefix cache, and sends what the timed requests should find there."""

    def measure(
        self, target: Target, context: int | None, window: AbstractContextManager[Any]
    ) -> Measurement:
        """Sends the timed requests. `window`, such as a power meter, is held only while they are sent."""
        context = context if self._load.file else None  # only a file's requests are left out for their length
        if isinstance(self._timed, Supply):
            return self._measure_open_ended(target, self._timed, context, window)
        with window:
            reports = self._send(target, self._timed, context)
        cached_tokens, (client, flaws) = _cached_tokens(reports), client_outcome(reports)
        requests = request_table(reports, self._tokenizer, self._timed.requests, context)
        whole = summarize(requests, self._point.server.gpus, self._load.goodput)
        metrics = counted_metrics(whole, requests, self._load) | client
        return Measurement(metrics, requests, flaws, cached_tokens)

    def _measure_open_ended(
        self, target: Target, supply: Supply, context: int | None, window: AbstractContextManager[Any]
    ) -> Measurement:
        load, gpus, span = self._load, self._point.server.gpus, None
        with closing(Supervisor(load, supply, self._processes, context)) as supervisor, window:
            reports = self._clients.send(target, supervisor.source, self._processes, supervisor.attend)
        sent, cached_tokens = sum(len(report.sent) for report in reports), _cached_tokens(reports)
        client, flaws = client_outcome(reports)
        requests = request_table(reports, self._tokenizer, supervisor.over_context(sent), context)
        whole = summarize(requests, gpus, load.goodput) | {"num_requests": sent}
        if load.measure == "count":
            metrics = counted_metrics(whole, requests, load)
            metrics["warnings"] = [RAN_OUT] if supervisor.ran_out(sent) else []
        else:
            metrics = steady_metrics(whole, requests, load, gpus, supervisor.estimate)
            flaws += unsettled(metrics, load, supervisor.ran_out(sent))
            if "window_s" in metrics:
                start = reports[0].origin + metrics["window_start_s"]
                span = (start, start + metrics["window_s"])
        return Measurement(metrics | client, requests, flaws, cached_tokens, span)

    def _send(self, target: Target, spool: Spool, context: int | None = None) -> list[ClientReport]:
        source = RequestList(spool, self._load.concurrency, context, self._load.max_failed_fraction)
        return self._clients.send(target, source, self._processes)


def client_outcome(reports: list[ClientReport]) -> tuple[dict[str, Any], list[Flaw]]:
    """Call it before `request_table`, which empties the reports."""
    columns, flaws = client_columns(reports)
    columns["several_replies"] = any(sent.request.replies > 1 for report in reports for sent in report.sent)
    if gave_up := next((report.gave_up for report in reports if report.gave_up), None):
        errors = [sent.reply.error for report in reports for sent in report.sent if sent.reply.error]
        error = f"The point was stopped early, after {len(errors):,} requests had failed. {errors[-1]}"
        columns = {"status": gave_up, "error": error} | columns
    return columns, flaws


def _cached_tokens(reports: list[ClientReport]) -> int:
    return sum(sent.reply.cached_tokens or 0 for report in reports for sent in report.sent)
