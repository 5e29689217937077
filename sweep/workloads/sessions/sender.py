"""The steps of a point that plays sessions, and its own columns."""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import count
from math import ceil
from random import Random
from typing import Any

import numpy as np
import pyarrow as pa

from sweep.columns.column import columns_of
from sweep.columns.metrics import CallColumns
from sweep.core.errors import Failure, Status
from sweep.core.target import Target
from sweep.core.tokenizer import Tokenizer
from sweep.load.judge import client_outcome, drift_warnings
from sweep.load.sources import RequestList, RequestSource, RequestSpec
from sweep.load.summary import numbers, request_table, succeeded, summarize, tpot_of
from sweep.load.window import burst_columns
from sweep.model import Point
from sweep.workloads.random import RandomPrompts
from sweep.workloads.requests import WARMUP_LENGTHS
from sweep.workloads.sender import Clients, Measurement, RequestSender, asks_for_several_replies
from sweep.workloads.sessions import Sessions
from sweep.workloads.sessions.lanes import Play, Playing, SentCall, SessionLanes
from sweep.workloads.sessions.prompts import PlayRequests, RequestBuilder

_OPENINGS, _OPENING_CHARACTERS = 8, 16_000

GRACE_S = 30  # for the replies that are under way when a timed point's window closes


class SessionSender(RequestSender):
    """Its test request and warm-up are random prompts, unless it starts in mid-session and so is primed."""

    def __init__(
        self, workload: Sessions, point: Point, model: str, tokenizer: Tokenizer, clients: Clients
    ) -> None:
        if workload.data.download:
            message = f"{workload.data.path} had not been downloaded when this was planned."
            raise Failure(Status.BAD_PROMPTS, message)
        warm_up = replace(
            point.load,
            settings=RandomPrompts.like(workload, duration_s=None, client_processes=1),
            input_tokens=WARMUP_LENGTHS[0],
            output_tokens=WARMUP_LENGTHS[1],
            num_requests=0,
            warmup_requests=0 if workload.start_within else point.load.warmup_requests,
        )
        super().__init__(replace(point, load=warm_up), model, tokenizer, clients)
        self._workload, self._replay = workload, point.load
        self._builder = RequestBuilder(workload, point, model, tokenizer)
        self._lanes: SessionLanes | None = None
        self._started = 0

    def close(self) -> None:
        super().close()
        self._builder.close()
        self._lanes = None

    def prime(self, target: Target) -> None:
        """The first prompts are built only now, since those of a whole boot might not fit in memory."""
        load = self._replay
        self._lanes = lanes = SessionLanes(self._workload, load, self._plays())
        self._builder.wait()
        if not self._workload.start_within:
            return
        lanes.begin_warm_up(ceil(load.warmup_requests / (load.concurrency or 1)))
        for sent in self._clients.send(target, lanes)[0].sent:
            reply, call = sent.reply, lanes.calls[sent.request.index]
            is_lost = reply.status in (Status.STALLED, Status.UNREACHABLE)
            if is_lost or not (reply.status == "ok" or call.subagent or call.overflowed):
                message = f"Turn {call.turn} of session {call.session} failed in the warm-up. {reply.error}"
                raise Failure(Status(reply.status) if is_lost else Status.REQUESTS_FAILED, message)
        self._builder.wait()

    def measure(
        self, target: Target, context: int | None, window: AbstractContextManager[Any]
    ) -> Measurement:
        """Every call is sent whatever `context` is, since only the server knows a prompt's whole length."""
        workload, lanes = self._workload, self._lanes
        assert lanes
        lanes.begin_measuring()
        with window:
            reports = self._clients.send(target, lanes)
        several_replies = asks_for_several_replies(reports)
        client, flaws = client_outcome(reports)
        requests = _with_calls(request_table(reports, self._tokenizer), lanes.calls, workload.duration_s)
        metrics = summarize(requests, self._point.server.gpus, workload.goodput.items())
        metrics |= burst_columns(requests, self._replay, has_rounds=False)
        metrics |= _session_metrics(requests, lanes.calls) | client
        # A session's lengths are those before the chat template, so they may be further from the server's.
        warnings = drift_warnings(requests, workload.max_prompt_error)
        if too_long := metrics["over_context"]:
            warnings.insert(0, f"{too_long} requests were longer than the context and ended their streams.")
        return Measurement(metrics, requests, flaws, warnings, several_replies)

    def openings(self) -> list[RequestSource]:
        sources: list[RequestSource] = []
        for number in range(0, self._started, ceil(self._started / _OPENINGS)):
            requests = self._play(number).requests
            requests.prepare(0, 0)
            body = json.loads(requests.take(0, max_tokens=1)[1])
            for message in body["messages"]:
                if isinstance(text := message.get("content"), str):
                    message["content"] = text[:_OPENING_CHARACTERS]
            sources.append(RequestList(self._spool, self._spool.add([RequestSpec(body, 0, 1)])))
        return sources

    def _plays(self) -> Iterator[Playing]:
        """A timed point goes round the sessions again and again, in the order of their file."""
        workload = self._workload
        for number in count() if workload.duration_s else range(len(workload.records)):
            start = 0.0
            if workload.start_within and number < (self._replay.concurrency or 1):
                random = Random(f"{workload.seed} {self._point.sample} {number}")
                start = random.uniform(*workload.start_within)
            playing = self._play(number, start)
            for stream in playing.play.waiting:
                playing.requests.prepare(stream, max(playing.play.turns[stream] - 1, 0))
            self._started = number + 1
            yield playing

    def _play(self, number: int, start: float = 0) -> Playing:
        index = number % len(self._workload.records)
        session = self._workload.records[index]
        requests = PlayRequests(self._builder, session, index, number)
        return Playing(number, Play(session, self._workload.pause_scale, start), requests, {})


def _with_calls(requests: pa.Table, calls: Sequence[SentCall], duration_s: float | None) -> pa.Table:
    """Says which call each request was, and sets apart those that overflowed or outlasted the window."""
    ends_s = numbers(requests, "start_s") + numbers(requests, "e2el_ms") / 1000
    too_late = ends_s > (duration_s or np.inf) + GRACE_S
    statuses = [
        "over_context" if call.overflowed else "after_window" if late else status
        for call, late, status in zip(calls, too_late, requests["status"].to_pylist(), strict=True)
    ]
    columns = {name: [getattr(call, name) for call in calls] for name in columns_of(CallColumns)}
    for name, values in (columns | {"status": statuses}).items():
        field = requests.schema.field(name)
        requests = requests.set_column(
            requests.schema.get_field_index(name), field, pa.array(values, field.type)
        )
    return requests


def _session_metrics(requests: pa.Table, calls: Sequence[SentCall]) -> dict[str, Any]:
    metrics: dict[str, Any] = {"num_requests": len(calls), "sessions_played": len({c.play for c in calls})}
    ok = succeeded(requests)
    if not ok.any():
        return metrics
    names = ("ttft_ms", "e2el_ms", "input_tokens", "output_tokens", "ideal_cached_tokens")
    ttft, e2el, inputs, outputs, ideal = (numbers(requests, name)[ok] for name in names)
    cacheable = np.array([call.cacheable_tokens for call in calls], dtype=float)[ok]
    if total := np.where(np.isnan(cacheable), inputs, cacheable).sum():
        metrics["ideal_cache_hit_rate"] = float(ideal.sum() / total)
    token_ms = e2el / outputs
    spread = (token_ms.mean(), *np.percentile(token_ms, [50, 75, 95]))
    for name, value in zip(("mean", "median", "p75", "p95"), spread, strict=True):
        metrics[f"{name}_e2e_throughput_per_user"] = float(1000 / value)
    latencies = {"ttft": ttft, "e2el": e2el, "tpot": tpot_of(ttft, e2el, outputs)[outputs > 1]}
    return metrics | {
        f"p75_{name}_ms": float(np.percentile(ms, 75)) for name, ms in latencies.items() if len(ms)
    }
