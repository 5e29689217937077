"""An endpoint is a server that someone else runs: a deployment with no workers."""

import os
from collections.abc import Generator
from dataclasses import replace

from sweep.core.errors import Failure, Status
from sweep.core.target import Target
from sweep.engines import engine_names, get_engine
from sweep.engines.base import Dialect
from sweep.model import Server, digest
from sweep.node.actors import InProcess
from sweep.runtimes import stage_runtime
from sweep.runtimes.base import Launch
from sweep.runtimes.engine_parser import learn_dialect
from sweep.runtimes.python import Environment
from sweep.runtimes.staging import Staged, stage_tokenizer
from sweep.serve.control import Control
from sweep.serve.deployment import Deployment, Front, Observer


class Endpoint(Deployment):
    """Making one asks the server what it serves, or raises Failure."""

    def __init__(self, server: Server) -> None:
        self._server, self.actor = server, InProcess()
        target = Target(str(server.url), server.served_name or "", server.api_key, server.headers)
        self._control = Control(target, engine=None)
        models = self._control.models()
        served = next((model for model in models if model["id"] == target.model), models[0] if models else {})
        if not (target.model or served):
            raise Failure(Status.PROBE_FAILED, f"{target.url}/v1/models names no model. Add model=NAME.")
        self._target = replace(target, model=target.model or served["id"])
        self.tokenizer_name = server.tokenizer or str(served.get("root") or self._target.model)
        self._context = served.get("max_model_len") if isinstance(served.get("max_model_len"), int) else None
        # An engine names itself as the owner of its model.
        engine = get_engine(served["owned_by"]) if served.get("owned_by") in engine_names() else None
        name, version = (engine.name, engine.version(self._control.fetch)) if engine else (None, None)
        self.columns = {
            "model": self._target.model,
            "engine": name,
            "engine_version": version,
            "engine_build": " ".join(filter(None, [name, version, self._target.model])),
            "kv_capacity_tokens": sum(self._control.kv_capacities(engine) if engine else ()) or None,
        }
        marks = self._control.metrics(
            {"process": "process_start_time_seconds", **(engine.start_gauges if engine else {})}
        )
        marks |= engine.start_settings(self._control.fetch) if engine else {}
        self.start_id = digest(marks, self._context) if marks else None  # another after each restart
        self._staged = Staged(Environment("", ""))

    def stage(self, loadgen: str) -> Generator[str, None, None]:
        """Fetches the tokenizer and, if an engine's own load generator is to be used, that engine."""
        try:
            folder = yield from stage_tokenizer(self.tokenizer_name, os.environ)
        except Failure as failure:
            remedy = "Name the server's tokenizer with tokenizer=NAME_OR_DIR."
            raise Failure(failure.status, f"{failure}\n{remedy}") from None
        self._staged = replace(self._staged, tokenizer=folder)
        if loadgen != "builtin":
            client = replace(
                self._server, engine=loadgen, program=get_engine(loadgen).client_command(Dialect())
            )
            installed = yield from stage_runtime(client, os.environ)
            self._staged = Staged(installed, folder, dialect=learn_dialect(client, installed, os.environ))

    async def start(self, observer: Observer) -> Front:
        launch = Launch("sweep-client", self._server.runtime, (), private_env={"DO_NOT_TRACK": "1"})
        return Front(self._target, self.columns["engine"], self._staged, launch)

    async def ready(self) -> int | None:
        return self._context

    async def diagnose(self) -> None:
        """A lost endpoint says nothing about the load that it was under, so no row is charged with it."""
        try:
            self._control.models()
        except Failure as failure:
            raise Failure(Status.UNREACHABLE, f"The server was lost during the run. {failure}") from None

    async def __aexit__(self, *error: object) -> None:
        self.actor.kill()
        self._control.close()
