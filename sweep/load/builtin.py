"""The built-in load generator's steps for one point: prepare, probe, warm up, measure."""

import tempfile
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sweep.errors import Failure
from sweep.load.batch import Batch
from sweep.load.clients import Clients, processes_for
from sweep.load.records import request_table
from sweep.load.summary import summarize
from sweep.load.target import Target
from sweep.load.tokenizer import Tokenizer
from sweep.load.workloads import Workload
from sweep.plan.values import Point

_SATURATED_CPU = 0.9
_SATURATED_LAG_MS = 20
_PROBE_SLACK_TOKENS = 4


@dataclass(frozen=True)
class Measurement:
    figures: dict[str, Any]
    requests: pa.Table


class PreparedLoad:
    """Making one encodes all of a point's requests, so it is done while the server boots."""

    def __init__(self, point: Point, model: str, tokenizer: Tokenizer, clients: Clients) -> None:
        self._point, self._tokenizer, self._clients = point, tokenizer, clients
        load = self._load = point.load
        self._processes = processes_for(load)
        clients.start(self._processes)
        workload = Workload(load, point.server.repeat, tokenizer)
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 - it lives until close()
        try:
            self._probe = Batch.write(self._spool, workload.probe(), load, model)
            self._warmups = Batch.write(self._spool, workload.warmups(), load, model)
            self._timed = Batch.write(self._spool, workload.timed(), load, model, workload.schedule())
        except OSError as error:
            raise Failure(
                "setup_failed", f"Cannot keep prompts in {tempfile.gettempdir()}: {error}"
            ) from None

    def close(self) -> None:
        self._spool.close()

    def probe(self, target: Target) -> None:
        """One short request, to find what would spoil every point. Other faults are the point's to count."""
        [share] = self._clients.send(target, self._probe, [0], cap=1)
        [exchange] = share.exchanges
        reply, intended = exchange.reply, self._probe.entries[0].input_tokens
        refused = reply.status.startswith("http_4") and reply.status != "http_429"
        if reply.status in ("unreachable", "stalled"):
            raise Failure(reply.status, f"The first request failed. {reply.error}")
        if refused:
            raise Failure("probe_failed", f"The first request failed. {reply.error}")
        allowed = max(self._load.max_prompt_error * intended, _PROBE_SLACK_TOKENS)
        if reply.input_tokens and abs(reply.input_tokens - intended) > allowed:
            raise Failure(
                "probe_failed",
                f"The server counted {reply.input_tokens} prompt tokens where {intended} were intended. "
                "Is the tokenizer the server's own? prompt_format=ids needs no agreement on text.",
            )

    def warm_up(self, target: Target) -> None:
        if count := len(self._warmups.entries):
            shares = self._clients.send(
                target, self._warmups, range(count), self._load.concurrency, self._processes
            )
            for exchange in (exchange for share in shares for exchange in share.exchanges):
                if exchange.reply.status == "stalled":
                    raise Failure("stalled", f"A warm-up request failed. {exchange.reply.error}")

    def measure(
        self, target: Target, context: int | None, window: AbstractContextManager[Any]
    ) -> Measurement:
        """`window` is held for just as long as requests are being sent."""
        load = self._load
        fitting = self._timed.fitting(context if load.file else None)
        with window:
            shares = self._clients.send(target, self._timed, fitting, load.concurrency, self._processes)
        requests = request_table(self._timed, set(fitting), shares, self._tokenizer)
        cpu = max(share.cpu for share in shares)
        lag_ms = max(float(np.percentile(share.lag_s, 99)) * 1000 for share in shares)
        health = {
            "client_processes": self._processes,
            "client_cpu": cpu,
            "client_lag_p99_ms": lag_ms,
            "client_saturated": cpu >= _SATURATED_CPU or lag_ms >= _SATURATED_LAG_MS,
        }
        return Measurement(summarize(requests, self._point.server.gpus, load.goodput) | health, requests)
