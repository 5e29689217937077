"""The steps of one point: prepare, test, warm up and measure."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import pyarrow as pa

from sweep.analysis.validity import Flaw
from sweep.core.errors import Failure, Status
from sweep.core.target import Target
from sweep.core.tokenizer import Tokenizer
from sweep.load.judge import PROMPT_SLACK_TOKENS, client_outcome, drift_warnings
from sweep.load.sources import RequestList, RequestSource, Spool, SpooledRequest
from sweep.load.summary import ClientReport, request_table, summarize
from sweep.load.supervisor import Supervisor
from sweep.load.window import (
    RAN_OUT,
    burst_columns,
    counted_metrics,
    overload_columns,
    steady_metrics,
    unsettled,
)
from sweep.model import Load, Point, digest
from sweep.workloads.requests import RequestMaker, encode_request

_STREAMS_PER_PROCESS = 1024
_TOKEN_RATE_PER_PROCESS = 80_000
_MAX_PROMPT_DRIFT = 0.02


class Clients(Protocol):
    """The load generator's processes, as in `sweep.load.clients`, which planning must not import."""

    def start(self, processes: int, attended: bool = False) -> None: ...

    def send(
        self,
        target: Target,
        source: RequestSource,
        processes: int = 1,
        attend: Callable[[], None] | None = None,
    ) -> list[ClientReport]: ...


@dataclass(frozen=True)
class Measurement:
    metrics: dict[str, Any]  # with a `status` and its `error` if the client stopped early
    requests: pa.Table
    flaws: Sequence[Flaw] = ()
    warnings: Sequence[str] = ()
    several_replies: bool = False  # whether some request asked for more than one
    span: tuple[float, float] | None = None  # the monotonic times of a steady point's window

    @property
    def cached_tokens(self) -> int:
        """The prefix cache hits that the replies themselves reported."""
        return sum(filter(None, self.requests["cached_tokens"].to_pylist()))


class Sender(ABC):
    """Sends one point's requests. The steps are in the order of their calls, and each may raise Failure."""

    def send_test_request(self, target: Target) -> None:  # noqa: B027 - a step is optional
        """Fails for a fault that would spoil every point. Any other is left for the point to count."""

    def warm_up(self, target: Target) -> None: ...  # noqa: B027

    def prime(self, target: Target) -> None:  # noqa: B027
        """Follows the reset of the prefix cache, and sends what the timed requests should find there."""

    @abstractmethod
    def measure(
        self, target: Target, context: int | None, window: AbstractContextManager[Any]
    ) -> Measurement:
        """Sends the timed requests. `window`, such as a power meter, is held only while they are sent."""

    def openings(self) -> list[RequestSource]:
        """How some of the timed prompts began, if they must be sent again to see that a reset works."""
        return []

    def close(self) -> None: ...  # noqa: B027


class RequestSender(Sender):
    """Sends a workload's `requests`. Encoding them is slow, so make it while the server boots."""

    def __init__(self, point: Point, model: str, tokenizer: Tokenizer, clients: Clients) -> None:
        load, repeat = point.load, point.sample
        self._point, self._load, self._tokenizer, self._clients = point, load, tokenizer, clients
        self._processes = _processes_for(load)
        clients.start(self._processes, attended=load.open_ended)
        self._spool = spool = Spool(partial(encode_request, settings=load.settings, model=model))
        maker = RequestMaker(load, repeat, tokenizer)
        self._test, self._warmups = spool.add([maker.test_request()]), spool.add(maker.warmups())
        self._supervisor, self._timed = None, []
        if load.open_ended:
            maker = RequestMaker(_with_own_seed(load), repeat, tokenizer)
            self._supervisor = Supervisor(load, spool, maker.timed(), maker.due_times_s())
        else:
            self._timed = spool.add(maker.timed(), maker.due_times_s())

    def close(self) -> None:
        self._spool.close()

    def send_test_request(self, target: Target) -> None:
        [sent] = self._clients.send(target, RequestList(self._spool, self._test))[0].sent
        reply, intended = sent.reply, sent.request.input_tokens
        if reply.status in (Status.UNREACHABLE, Status.STALLED):
            raise Failure(Status(reply.status), f"The test request failed. {reply.error}")
        if reply.status.startswith("http_4") and reply.status != "http_429":
            raise Failure(Status.PROBE_FAILED, f"The server refused the test request. {reply.error}")
        allowed = max(self._load.settings.max_prompt_error * intended, PROMPT_SLACK_TOKENS)
        if intended and reply.input_tokens and abs(reply.input_tokens - intended) > allowed:
            raise Failure(
                Status.PROBE_FAILED,
                f"The server counted {reply.input_tokens} prompt tokens where {intended} were intended. "
                "Check that the tokenizer is the server's own, or send token ids with prompt_format=ids.",
            )

    def warm_up(self, target: Target) -> None:
        for report in self._send(target, self._warmups) if self._warmups else ():
            for sent in report.sent:
                if sent.reply.status == Status.STALLED:
                    raise Failure(Status.STALLED, f"A warm-up request failed. {sent.reply.error}")

    def measure(
        self, target: Target, context: int | None, window: AbstractContextManager[Any]
    ) -> Measurement:
        load, supervisor = self._load, self._supervisor
        if load.input_tokens:  # planning has seen to it that these fit
            context = None
        if supervisor:
            with supervisor.feeding(self._processes, context) as feed, window:
                reports = self._clients.send(target, feed, self._processes, supervisor.attend)
        else:
            with window:
                reports = self._send(target, [request for request in self._timed if request.fits(context)])
        sent, several_replies = sum(len(report.sent) for report in reports), asks_for_several_replies(reports)
        planned = supervisor.over_context(sent) if supervisor else self._timed
        client, flaws = client_outcome(reports)
        requests = request_table(reports, self._tokenizer, planned, context)

        gpus, span, ran_out = self._point.server.gpus, None, bool(supervisor and supervisor.ran_out(sent))
        metrics = summarize(requests, gpus, load.settings.goodput.items())
        if supervisor:
            metrics["num_requests"] = sent
        if supervisor and load.is_steady:
            metrics = steady_metrics(metrics, requests, load, gpus, supervisor.estimate)
            flaws += unsettled(metrics, load, ran_out)
            if "window_s" in metrics:
                start = reports[0].origin + metrics["window_start_s"]
                span = (start, start + metrics["window_s"])
        else:
            metrics = counted_metrics(metrics, requests, load)
            metrics |= overload_columns(requests, load) | burst_columns(requests, load)
        warnings = list(self._warnings(metrics, requests, ran_out))
        return Measurement(metrics | client, requests, flaws, warnings, several_replies, span)

    def _send(self, target: Target, requests: list[SpooledRequest]) -> list[ClientReport]:
        load = self._load
        source = RequestList(self._spool, requests, load.concurrency, load.settings.max_failed_fraction)
        return self._clients.send(target, source, self._processes)

    def _warnings(self, metrics: dict[str, Any], requests: pa.Table, ran_out: bool) -> Iterator[str]:
        load, reached = self._load, metrics.get("max_concurrent_requests")
        if metrics["over_context"]:
            yield f"{metrics['over_context']} requests were longer than the context and were not sent."
        if reached and load.concurrency and not load.request_rate and reached < load.concurrency:
            yield f"At most {reached} requests ran at once, not the {load.concurrency} asked for."
        yield from drift_warnings(requests, _MAX_PROMPT_DRIFT)
        if ran_out and not load.is_steady:  # for a steady point, that is a flaw
            yield RAN_OUT


def asks_for_several_replies(reports: list[ClientReport]) -> bool:
    return any(sent.request.replies > 1 for report in reports for sent in report.sent)


def _processes_for(load: Load) -> int:
    """Returns how many client processes a load needs. There are never more processes than users."""
    token_rate = (load.request_rate or 0) * (load.output_tokens or (0, 0))[1]
    needed = max((load.concurrency or 0) / _STREAMS_PER_PROCESS, token_rate / _TOKEN_RATE_PER_PROCESS)
    wanted = load.settings.client_processes or min(int(needed) + 1, len(os.sched_getaffinity(0)))
    return min(wanted, load.concurrency or wanted)


def _with_own_seed(load: Load) -> Load:
    """Points that differ only in how they end must not find each other's prompts in a prefix cache."""
    settings = load.settings
    seed = digest(settings.seed, settings.measure, settings.duration_s, settings.tolerance, load.limits)
    return load.with_settings(seed=int(seed, 16))
