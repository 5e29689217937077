"""The steps of a point that plays sessions."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import count
from math import ceil
from random import Random
from typing import Any

from sweep.core.errors import Failure
from sweep.core.status import Status
from sweep.core.target import Target
from sweep.core.tokenizer import Tokenizer
from sweep.load.builtin import Measurement, PreparedLoad, client_outcome
from sweep.load.clients import Clients
from sweep.load.records import request_table
from sweep.load.sessions.metrics import session_metrics, with_calls
from sweep.load.sessions.play import Play
from sweep.load.sessions.requests import PlayRequests, RequestBuilder
from sweep.load.sources.request_list import RequestList
from sweep.load.sources.session_lanes import Playing, SessionLanes
from sweep.load.sources.spool import Spool
from sweep.load.summary import summarize
from sweep.load.supply import writing_prompts
from sweep.load.workloads import RequestSpec
from sweep.model import Point

_RANDOM_INPUT, _RANDOM_OUTPUT = (128, 128), (16, 16)
_OPENINGS, _OPENING_CHARACTERS = 8, 16_000


class PreparedSessions(PreparedLoad):
    """Its test request and warm-up are random prompts, unless it starts in mid-session and so is primed."""

    def __init__(self, point: Point, model: str, tokenizer: Tokenizer, clients: Clients) -> None:
        load = self._replay = point.load
        assert load.file
        if not load.file.sessions:
            raise Failure(
                Status.BAD_PROMPTS, f"{load.file.path} had not been downloaded when this was planned."
            )
        warmups = 0 if load.start_within else load.warmup_requests
        plain = replace(load, file=None, duration_s=None, num_requests=0, warmup_requests=warmups)
        plain = replace(plain, input_tokens=_RANDOM_INPUT, output_tokens=_RANDOM_OUTPUT, client_processes=1)
        super().__init__(replace(point, load=plain), model, tokenizer, clients)
        self._sessions, self._model = load.file.sessions, model
        self._builder = RequestBuilder(load, point.server.repeat, model, tokenizer)
        self._lanes: SessionLanes | None = None
        self._started = 0

    def close(self) -> None:
        super().close()
        self._builder.close()
        self._lanes = None

    def prime(self, target: Target) -> None:
        """The first prompts are built only now, since those of a whole boot might not fit in memory."""
        load = self._replay
        self._lanes = lanes = SessionLanes(load, self._plays())
        self._builder.wait()
        if not load.start_within:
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
        load, lanes = self._replay, self._lanes
        assert lanes
        lanes.begin_measuring()
        with window:
            reports = self._clients.send(target, lanes)
        client, flaws = client_outcome(reports)
        requests = with_calls(request_table(reports, self._tokenizer), lanes.calls, load.duration_s)
        metrics = summarize(requests, self._point.server.gpus, load.goodput)
        metrics |= session_metrics(requests, lanes.calls)
        return Measurement(metrics | client, requests, flaws)

    def repeat_openings(self, target: Target) -> Iterator[None]:
        """Sends again how some of the sessions began. It yields before each, for the cache to be reset."""
        for number in range(0, self._started, ceil(self._started / _OPENINGS)):
            requests = self._play(number).requests
            requests.prepare(0, 0)
            body = json.loads(requests.take(0, max_tokens=1)[1])
            for message in body["messages"]:
                if isinstance(text := message.get("content"), str):
                    message["content"] = text[:_OPENING_CHARACTERS]
            with writing_prompts():
                spool = Spool(self._file, [RequestSpec(body, 0, 1)], self._replay, self._model)
            yield
            self._clients.send(target, RequestList(spool, 1))

    def _plays(self) -> Iterator[Playing]:
        """A timed point goes round the sessions again and again, in the order of their file."""
        load = self._replay
        for number in count() if load.duration_s else range(len(self._sessions)):
            start = 0.0
            if load.start_within and number < (load.concurrency or 1):
                start = Random(f"{load.seed} {self._point.server.repeat} {number}").uniform(
                    *load.start_within
                )
            playing = self._play(number, start)
            for stream in playing.play.waiting:
                playing.requests.prepare(stream, max(playing.play.turns[stream] - 1, 0))
            self._started = number + 1
            yield playing

    def _play(self, number: int, start: float = 0) -> Playing:
        session = self._sessions[index := number % len(self._sessions)]
        requests = PlayRequests(self._builder, session, index, number)
        return Playing(number, Play(session, self._replay.pause_scale, start), requests, {})
