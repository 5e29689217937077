"""Runs a server's points and checks, one after another, once it is up."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from sweep.errors import Failure
from sweep.evals.exam import Exam
from sweep.evals.grade import sit
from sweep.load.builtin import PreparedLoad
from sweep.load.clients import Clients, raise_file_limit
from sweep.load.engine_clients import EngineClient, RunInRuntime
from sweep.load.judge import judge
from sweep.load.target import Target
from sweep.load.tokenizer import Tokenizer
from sweep.metrics import within_limits
from sweep.plan.search import next_probe
from sweep.plan.values import Check, Eval, Point, Timeouts, Work
from sweep.serve.commands import eval_command, load_command
from sweep.serve.control import Control
from sweep.serve.events import Graded, Measured, now
from sweep.serve.telemetry import GpuWindow, counter_figures
from sweep.store.schema import ANSWERS


@dataclass(frozen=True)
class Assignment:
    """What is left to do on one server."""

    work: Work
    timeouts: Timeouts = field(default_factory=Timeouts)
    exams: Mapping[Eval, Exam] = field(default_factory=dict)
    probed: Mapping[str, Mapping[int, bool]] = field(default_factory=dict)  # a search's outcomes so far


@dataclass(frozen=True)
class Subject:
    """A server that is up."""

    target: Target
    control: Control
    context: int | None
    metered_gpus: Sequence[str] = ()
    death: Callable[[], str | None] = lambda: None  # why it is no longer serving, if it is not
    can_restart: bool = False


class Bench(ExitStack):
    def __init__(self, assignment: Assignment, model: str, run_in_runtime: RunInRuntime) -> None:
        super().__init__()
        self._assignment, self._work, self._model = assignment, assignment.work, model
        self._run_in_runtime = run_in_runtime
        self._clients = self.enter_context(Clients(assignment.timeouts.stall_s))
        self._prepared: dict[str, PreparedLoad | EngineClient | Failure] = {}
        self._probed: set[object] = set()
        self._tokenizer: Tokenizer | None = None

    def prepare(self, tokenizer: Tokenizer) -> None:
        """Makes the prompts of every point that is known in advance."""
        self._tokenizer = tokenizer
        for point in self._work.points:
            if not point.search:
                self._prepared[point.id] = self._prepare(point)

    def run(self, subject: Subject) -> Iterator[Measured | Graded]:
        """Stops early if the server is lost. Raises Failure if a probe shows that no point can work."""
        for event in self._results(subject):
            yield event
            if event.row["status"] in ("server_died", "stalled") and subject.can_restart:
                return

    def _results(self, subject: Subject) -> Iterator[Measured | Graded]:
        for point in self._work.points:
            if point.search is None:
                yield self._measure(point, subject)
                continue
            passed = dict(self._assignment.probed.get(point.id, {}))
            while concurrency := next_probe(point.search, passed):
                measured = self._measure(point.probe(concurrency), subject)
                passed[concurrency] = within_limits(measured.row, point.search.limits)
                yield measured
        for check in self._work.checks:
            yield self._grade(check, subject)

    def _prepare(self, point: Point) -> PreparedLoad | EngineClient | Failure:
        assert self._tokenizer
        try:
            raise_file_limit(point.load.concurrency or 0)
            if point.load.loadgen != "builtin":
                return EngineClient(
                    point, self._tokenizer, self._run_in_runtime, self._assignment.timeouts.stall_s
                )
            prepared = PreparedLoad(point, self._model, self._tokenizer, self._clients)
        except Failure as failure:
            return failure
        self.callback(prepared.close)
        return prepared

    def _measure(self, point: Point, subject: Subject) -> Measured:
        prepared = self._prepared.pop(point.id, None) or self._prepare(point)
        row = point.columns() | {"started_at": now()}
        if isinstance(prepared, Failure):
            return Measured(
                row | {"status": prepared.status, "error": prepared.message, "finished_at": now()}
            )
        kind = (point.load.api, point.load.prompt_format, point.load.chat_template)
        if isinstance(prepared, PreparedLoad) and kind not in self._probed:
            prepared.probe(subject.target)
            self._probed.add(kind)
        requests = None
        try:
            figures, requests = self._timed(point, prepared, subject)
        except Failure as failure:
            figures = {"status": failure.status, "error": failure.message}
        prepared.close()
        row |= {"finished_at": now()} | figures
        return Measured(self._unless_it_died(row, subject), requests)

    def _timed(
        self, point: Point, prepared: PreparedLoad | EngineClient, subject: Subject
    ) -> tuple[dict[str, Any], pa.Table]:
        target, control = subject.target, subject.control
        prepared.warm_up(target)
        reset = control.reset_cache(self._assignment.timeouts.flush_s) if point.server.prefix_cache else None
        before, window, started = control.counters(), GpuWindow(subject.metered_gpus), now()
        measurement = prepared.measure(target, subject.context, window)
        figures: dict[str, Any] = dict(
            measurement.figures, started_at=started, finished_at=now(), cache_reset=reset
        )
        if isinstance(prepared, PreparedLoad):  # an engine's client also warms up inside this window
            figures |= counter_figures(before, control.counters())
            figures |= window.figures(figures.get("total_output_tokens"))
            figures["load_command"] = load_command(point, target)
        figures |= judge(figures, measurement.requests, point.load)
        if reset and not reset.startswith("ok"):
            figures["warnings"].append(f"The prefix cache was not reset before this point ({reset}).")
        if point.server.url and point.load.file and point.load.file.kind == "prompts":
            figures["warnings"].append(
                "An endpoint's prefix cache is not reset, so it may have held the file's prompts already."
            )
        return figures, measurement.requests

    def _grade(self, check: Check, subject: Subject) -> Graded:
        row = check.columns() | {"started_at": now(), "eval_command": eval_command(check, subject.target)}
        raise_file_limit(0)
        exam = self._assignment.exams[check.eval]
        grade = sit(exam, subject.target, subject.context, self._assignment.timeouts.stall_s)
        row |= grade.columns | {"finished_at": now()}
        return Graded(self._unless_it_died(row, subject), pa.Table.from_pylist(grade.answers, ANSWERS))

    @staticmethod
    def _unless_it_died(row: dict[str, Any], subject: Subject) -> dict[str, Any]:
        troubled = row.get("failed") or row["status"] not in ("ok", "check_failed")
        if troubled and (cause := subject.death()):
            return row | {"status": "server_died", "error": f"The server died: {cause}"}
        return row
