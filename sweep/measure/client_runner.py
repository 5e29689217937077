"""Runs an engine's own load generator inside that engine's runtime."""

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sweep.core.errors import Failure
from sweep.core.status import Status
from sweep.load.engine_clients import RunInRuntime
from sweep.node.process import Process
from sweep.runtimes.base import Installed, Launch

_KEY_VARIABLES = ("OPENAI_API_KEY", "API_KEY")  # the engines' clients send these to any server
_NO_PROXY = {"no_proxy": "*", "NO_PROXY": "*"}  # vLLM's would send the load, and the key, through a proxy


def client_runner(installed: Installed, like: Launch, environ: Mapping[str, str]) -> RunInRuntime:
    environ = {name: value for name, value in environ.items() if name not in _KEY_VARIABLES} | _NO_PROXY

    def run(
        argv: Sequence[str], env: Mapping[str, str], folders: Sequence[str], patience_s: float
    ) -> list[str]:
        name = f"{like.name}-load-{uuid.uuid4().hex[:8]}"
        launch = replace(like, name=name, argv=argv, env=env, folders=(*like.folders, *folders))
        command = installed.command(launch, environ)
        with Process(command, stop_s=2, cpus=like.cpus) as process:
            heard = time.monotonic()
            while (status := process.exit_status(wait_s=0.2)) is None:
                if process.new_log():
                    heard = time.monotonic()
                elif time.monotonic() - heard > patience_s:
                    raise Failure(Status.STALLED, f"{argv[0]} showed no progress for {patience_s:g} s.")
            if status:
                raise Failure(Status.CLIENT_DIED, f"{argv[0]} exited with status {status}: {process.cause()}")
        return list(command.shown)

    return run
