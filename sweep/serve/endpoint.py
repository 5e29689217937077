"""Measures a server that someone else runs."""

import os
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from sweep.errors import Failure
from sweep.load.engine_clients import client_program
from sweep.load.target import Target
from sweep.load.tokenizer import Tokenizer
from sweep.plan.values import Server
from sweep.serve.bench import Assignment, Bench, Subject
from sweep.serve.client_runner import client_runner
from sweep.serve.control import Control
from sweep.serve.events import Event, Failed
from sweep.serve.runtimes import stage_runtime
from sweep.serve.runtimes.base import Installed, Launch
from sweep.serve.runtimes.python import Environment
from sweep.serve.staging import stage_tokenizer


class Endpoint:
    """Making one asks the server what it serves, or raises Failure."""

    def __init__(self, server: Server) -> None:
        self._server = server
        target = Target(str(server.url), server.served_name or "", server.api_key)
        self._control = Control(target, engine=None)
        models = self._control.models()
        served = next((model for model in models if model["id"] == target.model), models[0] if models else {})
        if not (target.model or served):
            raise Failure("probe_failed", f"{target.url}/v1/models names no model. Add model=NAME.")
        self._target = replace(target, model=target.model or served["id"])
        self.tokenizer_name = server.tokenizer or str(served.get("root") or self._target.model)
        self._context = served.get("max_model_len") if isinstance(served.get("max_model_len"), int) else None
        self._control.recognise(served.get("owned_by"))
        engine = self._control.engine
        name, version = (engine.name, engine.version(self._control.fetch)) if engine else (None, None)
        self.columns: dict[str, Any] = {
            "model": self._target.model,
            "engine": name,
            "engine_version": version,
            "engine_build": " ".join(filter(None, [name, version, self._target.model])),
        }
        self._tokenizer: Tokenizer | None = None
        self._client_runtime: Installed = Environment("", "")

    def stage(self, loadgen: str) -> Generator[str, None, None]:
        folder = yield from stage_tokenizer(self.tokenizer_name, os.environ)
        self._tokenizer = Tokenizer.from_folder(folder)
        if loadgen != "builtin":
            client = replace(self._server, engine=loadgen, program=client_program(loadgen))
            self._client_runtime = yield from stage_runtime(client, os.environ)

    def run(self, assignment: Assignment) -> Iterator[Event]:
        launch = Launch("sweep-client", self._server.runtime, (), private_env={"DO_NOT_TRACK": "1"})
        runner = client_runner(self._client_runtime, launch, os.environ)
        with closing(self._control), Bench(assignment, self._target.model, runner) as bench:
            if self._tokenizer:
                bench.prepare(self._tokenizer)
            try:
                for event in bench.run(Subject(self._target, self._control, self._context)):
                    if event.row.get("failed") or event.row["status"] not in ("ok", "check_failed"):
                        self._require_an_answer()
                    yield event
            except Failure as failure:
                yield Failed(failure.status, failure.message)

    def _require_an_answer(self) -> None:
        """A lost server says nothing about the load that it was under, so that row is tried again too."""
        try:
            self._control.models()
        except Failure as failure:
            raise Failure("unreachable", f"The server was lost during the run. {failure.message}") from None
