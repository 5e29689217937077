"""The steps of one point with the built-in load generator: prepare, test, warm up and measure."""

import tempfile
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sweep.errors import Failure
from sweep.load.clients import Clients, processes_for
from sweep.load.records import ClientReport, request_table
from sweep.load.sources.request_list import RequestList
from sweep.load.sources.spool import Spool
from sweep.load.summary import summarize
from sweep.load.workloads import RequestMaker
from sweep.plan.values import Point
from sweep.status import Status
from sweep.target import Target
from sweep.tokenizer import Tokenizer

_SATURATED_CPU = 0.9
_SATURATED_LAG_MS = 20
_PROMPT_SLACK_TOKENS = 4


@dataclass(frozen=True)
class Measurement:
    metrics: dict[str, Any]
    requests: pa.Table


class PreparedLoad:
    """A point whose requests are ready to send. Encoding them is slow, so make it while the server boots."""

    def __init__(self, point: Point, model: str, tokenizer: Tokenizer, clients: Clients) -> None:
        self._point, self._tokenizer, self._clients = point, tokenizer, clients
        load = self._load = point.load
        self._processes = processes_for(load)
        clients.start(self._processes)
        maker = RequestMaker(load, point.server.repeat, tokenizer)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives until close()
        try:
            self._test = Spool(self._file, [maker.test_request()], load, model)
            self._warmups = Spool(self._file, maker.warmups(), load, model)
            self._timed = Spool(self._file, maker.timed(), load, model, maker.due_times_s())
        except OSError as error:
            message = f"Cannot write the prompts to {tempfile.gettempdir()}: {error}"
            raise Failure(Status.SETUP_FAILED, message) from None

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
        allowed = max(self._load.max_prompt_error * intended, _PROMPT_SLACK_TOKENS)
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

    def measure(
        self, target: Target, context: int | None, window: AbstractContextManager[Any]
    ) -> Measurement:
        """Sends the timed requests. `window`, such as a power meter, is held only while they are sent."""
        context = context if self._load.file else None  # only a file's requests are left out for their length
        with window:
            reports = self._send(target, self._timed, context)
        requests = request_table(reports, self._tokenizer, self._timed.requests, context)
        cpu = max(report.cpu for report in reports)
        lag_ms = max(float(np.percentile(report.lags_s, 99)) * 1000 for report in reports)
        metrics = summarize(requests, self._point.server.gpus, self._load.goodput) | {
            "client_processes": self._processes,
            "client_cpu": cpu,
            "client_lag_p99_ms": lag_ms,
            "client_saturated": cpu >= _SATURATED_CPU or lag_ms >= _SATURATED_LAG_MS,
        }
        return Measurement(metrics, requests)

    def _send(self, target: Target, spool: Spool, context: int | None = None) -> list[ClientReport]:
        source = RequestList(spool, self._load.concurrency, context)
        return self._clients.send(target, source, self._processes)
