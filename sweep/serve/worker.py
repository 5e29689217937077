"""A worker is one engine process on one node. This code runs on that node."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from threading import Lock
from typing import Any

import psutil

from sweep.engines import get_engine
from sweep.engines.base import Rendezvous
from sweep.errors import Failure
from sweep.gpus import ask, handle_of
from sweep.plan.values import Server, Timeouts
from sweep.serve.claim import Claim
from sweep.serve.control import Control
from sweep.serve.gpu_health import gpu_limits
from sweep.serve.launch import LOOPBACK, launch_for
from sweep.serve.node import Slot
from sweep.serve.process import Process
from sweep.serve.runtimes.base import Launch
from sweep.serve.staging import Staged
from sweep.status import Status
from sweep.target import Target


class Worker(ExitStack):
    """Making one claims its GPUs and ports, or raises Failure. Closing it leaves no process behind."""

    def __init__(
        self, server: Server, slot: Slot, staged: Staged, timeouts: Timeouts, environ: Mapping[str, str]
    ) -> None:
        super().__init__()
        self._server, self._slot, self._staged, self._timeouts = server, slot, staged, timeouts
        self._environ = {**environ, **staged.env}
        self._engine = get_engine(str(server.engine))
        self._claim = self.enter_context(Claim(slot, timeouts.drain_s))
        target = Target(f"http://{LOOPBACK}:{self._claim.port}", str(server.served_name), server.api_key)
        self._control = self.enter_context(closing(Control(target, self._engine)))
        self._one_at_a_time = Lock()  # the driver's calls arrive on several threads

    def target(self) -> Target:
        return self._control.target

    def start(self, meeting: Rendezvous | None) -> tuple[Launch, dict[str, Any]]:
        """Returns the launch, and the columns that say what runs where."""
        slot, installed = self._slot, self._staged.installed
        scratch = tempfile.mkdtemp(prefix="sweep-")
        launch = launch_for(self._server, slot, self._staged, self._claim.port, scratch, meeting)
        command, self._name = installed.command(launch, self._environ), launch.name
        process = Process(command, self._timeouts.stop_s, launch.cpus, self._claim.locks, scratch)
        self._process = self.enter_context(process)
        gpu = next(map(handle_of, slot.real_gpu_ids), None)
        return launch, {
            "runtime": installed.kind,
            "revisions": dict(self._staged.revisions),
            "gpu_name": gpu and ask("nvmlDeviceGetName", gpu),
            "driver_version": gpu and ask("nvmlSystemGetDriverVersion"),
            "server_command": list(command.shown),
            **gpu_limits(slot.real_gpu_ids),
        }

    def poll(self) -> tuple[str, int | None]:
        """Returns what it has logged since the last call, and its exit status if it has exited."""
        with self._one_at_a_time:
            return self._process.new_log(), self._process.exit_status()

    def is_healthy(self) -> bool:
        return self._control.healthy()

    def cause(self) -> str:
        """The line of its log that best says what went wrong."""
        return self._process.cause()

    def verify(self) -> tuple[int | None, str | None]:
        """Refuses a server that is not the planned one. Returns its context length and its version."""
        if not self._owns_the_port():
            message = f"Another program answers on port {self._claim.port}. It was left running."
            raise Failure(Status.PORT_TAKEN, message)
        layout, fetch = self._server.layout, self._control.fetch
        if layout and (difference := self._engine.layout_difference(layout, fetch, self._process.log())):
            raise Failure(Status.LAYOUT_MISMATCH, f"The server's layout is not the plan's: {difference}.")
        models = (fetch("/v1/models") or {}).get("data") or [{}]
        return models[0].get("max_model_len") or self._server.context, self._engine.version(fetch)

    def stop(self) -> str:
        """Returns the end of its log."""
        with self._one_at_a_time:
            self._process.stop()
            return self._process.new_log()

    def _owns_the_port(self) -> bool:
        """Someone else may have taken the port during the boot, and may even serve the same model."""
        ours = self._process.descendants()
        if pid := self._staged.installed.outside_pid(self._name, self._environ):
            with suppress(psutil.Error):
                ours |= {psutil.Process(pid), *psutil.Process(pid).children(recursive=True)}
        for process in ours:
            try:
                if any(c.laddr and c.laddr.port == self._claim.port for c in process.net_connections("tcp")):
                    return True
            except psutil.AccessDenied:  # it runs as a container's root, so we cannot list its sockets
                return True
            except psutil.Error:
                continue
        return False
